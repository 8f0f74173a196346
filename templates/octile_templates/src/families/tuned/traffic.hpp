// How a launch uses L2, and overlaps with its neighbours in the stream. None of it changes a
// result.
#pragma once

#include "octile/gemm/tuned/params.hpp"
#include "problem/gemm.hpp"

namespace octile::tuned {

uint64_t weights_hint(const Problem& problem, const Schedule& s);
uint64_t output_hint(const Schedule& s);

// Whether a miss in L2 should also fetch the next K block.
bool reads_ahead(const Problem& problem, const Schedule& s);

L2Prefetch prefetch_of_a(const octile_operand& a, const Problem& problem, const Schedule& s);
L2Prefetch prefetch_of_b(const octile_operand& b, const Problem& problem, const Schedule& s);

// Whether a tile lasts long enough to hide the drawing of the next one behind its last stages.
bool has_long_tiles(const Problem& problem, const Schedule& s);

bool releases_late(const Schedule& s, const Variant& variant, int sm_count);

}  // namespace octile::tuned
