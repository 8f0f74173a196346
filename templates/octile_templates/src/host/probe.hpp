// An empty kernel, never launched: the driver reports cluster sizes only for a given kernel.
#pragma once

namespace octile {

const void* probe_kernel();

}  // namespace octile
