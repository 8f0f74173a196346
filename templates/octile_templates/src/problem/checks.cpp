#include "problem/checks.hpp"

#include <cmath>

namespace octile {
namespace {

constexpr int64_t kMaxAlignment = int64_t{1} << 20;
constexpr int64_t kMaxStride = int64_t{1} << 37;  // what TMA takes
constexpr int64_t kMaxDecodedScaleStride = int64_t{1} << 29;

[[noreturn]] void refuse_format(const octile_operand& operand, const octile_format& format,
                                const char* name) {
  std::string choices;
  for (const FormatRecord& each : kFormats) {
    choices += join(choices.empty() ? "" : ", or ", kDTypes[each.dtype].constant, " and ");
    for (const int& group : each.groups) {
      if (group) choices += join(&group == each.groups ? "" : "/", group);
    }
    choices += join(" for ", each.name);
  }
  fail(OCTILE_INVALID, name, ".dtype is ", operand.dtype, ", and the block_cols of its format is ",
       format.block_cols, "; use ", choices);
}

const FormatRecord& check_format(const octile_operand& operand, const octile_format& format,
                                 const char* name) {
  const int index = format_of(operand, format);
  if (index < 0) refuse_format(operand, format, name);
  const FormatRecord& record = kFormats[index];
  require(format.scale_type >= 0 && format.scale_type < kScaleTypeCount &&
              record.scale_types >> format.scale_type & 1,
          "the scale_type of ", name, "'s format is ", format.scale_type,
          "; use an octile_scale_type that ", record.name, " takes");
  require(format.scale_block_stride >= 0 && format.scale_block_stride <= kMaxStride &&
              (!is_packed(format) ||
               (record.packing == Packing::kInterleave && operand.block_rows == 1)),
          "the scale_block_stride of ", name, "'s format is ", format.scale_block_stride,
          "; leave it 0, unless octile_pack has set it");
  require(operand.block_rows == 1 || operand.block_rows == record.most_block_rows, name,
          ".block_rows is ", operand.block_rows, "; scales must cover ",
          record.most_block_rows > 1 ? "1 or " : "exactly ", record.most_block_rows,
          record.most_block_rows > 1 ? " rows" : " row");
  require(!operand.zero_point || record.has_zero_point, name, ".zero_point is set, but ",
          record.name, " has none; leave it NULL");
  require(!operand.global_scale || record.has_global_scale, name, ".global_scale is set, but ",
          record.name, " has none; leave it NULL");
  require(!operand.row_exponent || is_packed(format), name,
          ".row_exponent is set, but the operand is not packed; leave it NULL");
  return record;
}

// Kernels copy a packed operand's scales in runs of 16 bytes.
void check_packed(const octile_operand& operand, const octile_format& format, const char* name,
                  int rows, int k, int64_t matrices, bool planning) {
  const PackedShape shape = packed_shape(format, rows, k);
  const bool needs_exponents = format.scale_type != OCTILE_SCALES_E8M0 && !planning;
  check_address(operand.scale, 16, false, name, ".scale");
  check_address(operand.zero_point, 16, false, name, ".zero_point");
  check_address(operand.row_exponent, 16, needs_exponents, name, ".row_exponent");
  check_stride(matrices, operand.scale_batch_stride, 16, name, "scale_batch_stride");
  check_stride(matrices, operand.row_exponent_batch_stride, 16, name, "row_exponent_batch_stride");
  require(operand.scale_row_stride == shape.per_chunk &&
              (shape.per_chunk == 1 || operand.scale_k_stride == 1) &&
              format.scale_block_stride >= shape.chunk_scales() &&
              format.scale_block_stride % 16 == 0,
          name, " is marked as packed, but its scales lack the strides of a packed ", rows, " x ",
          k, "; pass the operand and the format as octile_pack gave them");
}

}  // namespace

int32_t checked_size(int64_t size, const char* name, int64_t most) {
  require(size >= 0, name, " is ", size, "; it must not be negative");
  require_support(size <= most, name, " is ", size, "; the limit is ", most);
  return static_cast<int32_t>(size);
}

void check_stride(int64_t size, int64_t stride, int multiple, const char* operand,
                  const char* name) {
  if (size <= 1) return;
  require(stride >= 0 && stride <= kMaxStride, operand, ".", name, " is ", stride,
          "; it must lie between 0 and ", kMaxStride);
  require(stride % multiple == 0, operand, ".", name, " is ", stride, "; it must be a multiple of ",
          multiple, ", so pad the rows or copy the tensor");
}

void check_address(const void* address, int bytes, bool required, const char* owner,
                   const char* name) {
  require(address || !required, owner, name, " is NULL; pass device memory");
  require(is_aligned(address, bytes), owner, name, " is not aligned to ", bytes,
          " bytes; copy it to an aligned address");
}

void check_operand(const octile_operand& operand, const octile_format& format, const char* name,
                   int64_t rows, int64_t k, int64_t matrices, bool planning) {
  const FormatRecord& record = check_format(operand, format, name);
  const int k_multiple =
      larger(record.k_multiple, record.needs_packing ? block_cols_of(format) : 1);
  require(k % k_multiple == 0, name, " is ", record.name, " with a k of ", k,
          "; that must be a multiple of ", k_multiple, ", so pad both operands");
  if (rows == 0 || k == 0 || matrices == 0) return;
  // Only octile_pack reads such a weight, a word at a time.
  const int alignment = record.needs_packing && !is_packed(format) ? 4 : 16;
  check_address(operand.data, alignment, !planning, name, ".data");
  check_address(operand.scale, scale_bytes(format.scale_type), !planning, name, ".scale");
  check_stride(rows, operand.row_stride, alignment, name, "row_stride");
  check_stride(matrices, operand.batch_stride, alignment, name, "batch_stride");
  check_stride(ceil_div(rows, operand.block_rows), operand.scale_row_stride, 1, name,
               "scale_row_stride");
  if (operand.global_scale) {
    check_address(operand.global_scale, sizeof(float), false, name, ".global_scale");
    check_stride(rows, operand.global_scale_row_stride, 1, name, "global_scale_row_stride");
    check_stride(matrices, operand.global_scale_batch_stride, 1, name, "global_scale_batch_stride");
  }
  if (is_packed(format)) return check_packed(operand, format, name, rows, k, matrices, planning);
  const int64_t scale_columns = ceil_div(k, group_size(format, k));
  check_stride(scale_columns, operand.scale_k_stride, 1, name, "scale_k_stride");
  check_stride(matrices, operand.scale_batch_stride, 1, name, "scale_batch_stride");
  require(!record.decodes || scale_columns == 1 || operand.scale_k_stride <= kMaxDecodedScaleStride,
          name, ".scale_k_stride is ", operand.scale_k_stride, "; for ", record.name,
          " it must be at most 2^29, so copy the scales");
}

void check_weights(const octile_operand& operand, const octile_format& format, const char* name,
                   int64_t rows, int64_t k, int64_t matrices, bool planning) {
  if (operand.dtype == OCTILE_E5M2) refuse_format(operand, format, name);
  check_operand(operand, format, name, rows, k, matrices, planning);
}

void check_float_type(int dtype, const char* name, const char* suffix) {
  require(dtype >= OCTILE_BFLOAT16 && dtype <= OCTILE_FLOAT32, name, suffix, " is ", dtype,
          "; use OCTILE_BFLOAT16, OCTILE_FLOAT16 or OCTILE_FLOAT32");
}

void check_floats(const void* address, int dtype, bool required, const char* name) {
  check_float_type(dtype, name, "_dtype");
  check_address(address, element_bytes(dtype), required, "", name);
}

void check_ids(const void* address, int dtype, bool required) {
  require(dtype == OCTILE_INT32 || dtype == OCTILE_INT64, "ids_dtype is ", dtype,
          "; use OCTILE_INT32 or OCTILE_INT64");
  check_address(address, id_bytes(dtype), required, "", "expert_ids");
}

void check_token_output(const octile_output& out, int64_t tokens, int64_t cols, bool planning) {
  check_float_type(out.dtype, "out.dtype");
  if (tokens == 0 || cols == 0) return;
  check_address(out.data, element_bytes(out.dtype), !planning, "out", ".data");
  check_stride(tokens, out.row_stride, 1, "out", "row_stride");
  require(tokens == 1 || out.row_stride >= cols, "out.row_stride is ", out.row_stride,
          ", so rows of ", cols, " would overlap; make it at least that");
}

int32_t checked_alignment(int layout, int64_t alignment) {
  if (layout == OCTILE_OFFSETS) {
    require(alignment >= 0 && alignment <= kMaxAlignment, "alignment is ", alignment,
            "; it must lie between 1 and ", kMaxAlignment);
    return larger<int32_t>(alignment, 1);
  }
  if (layout != OCTILE_INDICES) return 1;
  const int64_t given = alignment ? alignment : 128;
  require(given == 16 || given == 32 || given == 64 || given == 128, "alignment is ", given,
          "; indices take 16, 32, 64 or 128");
  return given;
}

void check_workspace(const void* address, int64_t bytes, int64_t needed, const char* user,
                     const char* call) {
  if (needed == 0) return;
  require(address && bytes >= needed, "workspace holds ", address ? bytes : 0, " bytes, but ", user,
          " needs ", needed, "; size it with ", call, "_plan or ", call, "_workspace_bound");
  require(is_aligned(address, 16), "workspace is not aligned to 16 bytes; pass an aligned address");
}

void check_activation(const octile_activation& a) {
  require(unsigned(a.kind) < std::size(kActivationKinds), "activation.kind is ", a.kind,
          "; use an octile_activation_kind");
  const ActivationRecord& kind = kActivationKinds[a.kind];
  require(!a.reserved, "activation.reserved is set; leave it 0");
  require(!a.ungated || (a.up_offset == 0 && a.up_soft_limit == 0),
          "activation is ungated, so it has no up_offset or up_soft_limit; leave them 0");
  require(std::isfinite(a.alpha) && std::isfinite(a.up_offset), "activation.alpha is ", a.alpha,
          " and activation.up_offset is ", a.up_offset, "; both must be finite");
  require(kind.has_alpha || a.alpha == 0 || a.alpha == 1, "activation.alpha is ", a.alpha, ", but ",
          kind.constant, " has none; leave it 0");
  require(a.limit >= 0, "activation.limit is ", a.limit, "; it must be positive, or 0 for none");
  if (!kind.has_soft_limits) {
    return require(a.gate_soft_limit == 0 && a.up_soft_limit == 0,
                   "activation has soft limits, but ", kind.constant, " takes none; leave them 0");
  }
  // Their reciprocals must be normal numbers.
  const auto is_usable = [](float limit) { return limit >= 1e-30f && limit <= 1e30f; };
  require(is_usable(a.gate_soft_limit) && (a.up_soft_limit == 0 || is_usable(a.up_soft_limit)),
          "activation's soft limits are ", a.gate_soft_limit, " and ", a.up_soft_limit,
          "; each must lie between 1e-30 and 1e30, though up's may be 0 for none");
}

}  // namespace octile
