// Checks an expert layer's options.
#pragma once

#include "dispatch/request.hpp"

namespace octile {

MoeRequest check_moe_request(const octile_moe_args& args, const Device& device, bool planning);

}  // namespace octile
