#include "cuda/common/tensor_map.h"

#include <cudaTypedefs.h>

#include "core/check.h"
#include "cuda/common/runtime.h"

namespace linfuse::cuda {
namespace {

constexpr std::int64_t kStrideLimit = std::int64_t{1} << 40;

CUtensorMapSwizzle swizzle_of(std::int64_t row_bytes) {
  if (row_bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  return row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

}  // namespace

bool can_map(const Rows& rows, std::int64_t columns) {
  return rows.aligned_to(16) && rows.stride >= columns && rows.stride_bytes() < kStrideLimit;
}

CUtensorMap map_of(const Rows& rows, Extent matrix, Extent box) {
  static const auto encode = reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(
      driver_function("cuTensorMapEncodeTiled"));
  const int element = size_of(rows.dtype);
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.columns),
                              static_cast<cuuint64_t>(matrix.rows)};
  const auto stride = static_cast<cuuint64_t>(rows.stride_bytes());
  const cuuint32_t box_sizes[] = {static_cast<cuuint32_t>(box.columns),
                                  static_cast<cuuint32_t>(box.rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, element == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
             rows.data, sizes, &stride, box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzle_of(box.columns * element), CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError(concat("CUDA failed with error ", static_cast<int>(status),
                             " while describing a matrix of ", matrix.rows, " by ",
                             matrix.columns));
  }
  return map;
}

}  // namespace linfuse::cuda
