// Loading and unloading adapters.
#include <array>
#include <cmath>

#include "support/device_test.h"
#include "support/guarded.h"
#include "support/refusal.h"

namespace linfuse::test {
namespace {

constexpr int kInputs = 64;
constexpr int kWidth = 32;

Matrix filled(int rows, int columns, float value) {
  Matrix matrix(rows, columns);
  matrix.values.assign(matrix.values.size(), value);
  return matrix;
}

class Pools : public DeviceTest {
 protected:
  static PoolOptions options(DType dtype = DType::kFloat16) {
    return {.k = kInputs,
            .widths = {kWidth},
            .slots = 4,
            .max_rank = 64,
            .dtype = dtype,
            .device = backend().device(),
            .stream = backend().stream()};
  }

  static void load(AdapterPool& pool, int slot, const TensorView& a, const TensorView& b,
                   float scale = 1) {
    pool.load(slot, std::array{std::optional(AdapterSlice{a, b, scale})}, backend().stream());
  }

  /// Adds `rank` to every output of an input of ones.
  static void load_ones(AdapterPool& pool, int slot, int rank) {
    load(pool, slot, filled(rank, kInputs, 1).view(), filled(kWidth, rank, 1).view(),
         1.0F / kInputs);
  }

  /// What `slot` adds to the last output of an input of ones; NaN if it is empty.
  static float response(const AdapterPool& pool, std::int64_t slot) {
    GuardedMatrix x(backend(), pool.view().dtype, 1, kInputs, {});
    GuardedMatrix y(backend(), DType::kFloat32, 1, kWidth, {});
    GuardedMatrix ids(backend(), DType::kInt64, 1, 1, {});
    x.write(filled(1, kInputs, 1));
    y.write(Matrix(1, kWidth));
    ids.write(std::array{slot});
    const Plan plan(AddLoraArgs{y.matrix(), x.matrix(), pool.view(), ids.vector()});
    const GuardedScratch scratch(backend(), plan.scratch_bytes());
    const std::string refusal = refusal_of([&] { plan.run(scratch.get(), backend().stream()); });
    return refusal.find("an empty slot") != std::string::npos
               ? NAN
               : y.values(y.download())[0][kWidth - 1];
  }
};

TEST_P(Pools, MemoryFollowsTheLoadedRanks) {
  constexpr std::size_t kBytesPerRank = std::size_t{2} * (kInputs + kWidth);
  AdapterPool pool(options());
  const std::size_t empty = pool.bytes();
  EXPECT_LT(empty, kBytesPerRank);
  load_ones(pool, 0, 8);
  load_ones(pool, 3, 64);
  EXPECT_EQ(pool.bytes(), empty + 72 * kBytesPerRank);
  load_ones(pool, 3, 16);
  EXPECT_EQ(pool.bytes(), empty + 24 * kBytesPerRank);
  pool.unload(0, backend().stream());
  pool.unload(3, backend().stream());
  EXPECT_EQ(pool.bytes(), empty);
}

TEST_P(Pools, SlotsAreReplacedAndEmptiedOneAtATime) {
  AdapterPool pool(options());
  const void* table = pool.view().table;
  load_ones(pool, 1, 5);
  load_ones(pool, 2, 7);
  load_ones(pool, 1, 3);
  EXPECT_EQ(response(pool, 1), 3);
  pool.unload(1, backend().stream());
  EXPECT_TRUE(std::isnan(response(pool, 1)));
  EXPECT_EQ(response(pool, 2), 7);
  EXPECT_EQ(pool.view().table, table);
}

TEST_P(Pools, FactorsMayHaveAnyTypeStridesAndDevice) {
  constexpr auto kFloats = std::array{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
  Matrix b_transposed(3, kWidth);
  for (int r = 0; r < 3; ++r) b_transposed[r][kWidth - 1] = static_cast<float>(r + 1);
  for (const DType pool_type : kFloats) {
    for (const DType factor_type : kFloats) {
      GuardedMatrix a(backend(), factor_type, 3, kInputs, {5, 1});
      GuardedMatrix b(backend(), factor_type, 3, kWidth, {});
      a.write(filled(3, kInputs, 0.5F));
      b.write(b_transposed);
      AdapterPool pool(options(pool_type));
      load(pool, 0, a.matrix(),
           {b.matrix().data, factor_type, backend().device(), {kWidth, 3}, {1, kWidth}});
      EXPECT_EQ(response(pool, 0), 0.5F * kInputs * (1 + 2 + 3));
    }
  }
}

TEST_P(Pools, ARefusedLoadChangesNothing) {
  AdapterPool pool(options());
  load_ones(pool, 0, 4);
  const std::size_t bytes = pool.bytes();
  const auto expect_refused = [&](int slot, const Matrix& a, const Matrix& b, float scale,
                                  const std::string& message) {
    EXPECT_EQ(refusal_of([&] { load(pool, slot, a.view(), b.view(), scale); }),
              "AdapterPool.load: " + message);
    EXPECT_EQ(pool.bytes(), bytes);
    EXPECT_EQ(response(pool, 0), 4);
  };
  const Matrix a(2, kInputs);
  const Matrix b(kWidth, 2);
  expect_refused(4, a, b, 1, "slot is 4, expected 0 to 3");
  expect_refused(-1, a, b, 1, "slot is -1, expected 0 to 3");
  expect_refused(0, Matrix(2, 63), b, 1, "a[0] has shape [2, 63], expected [2, 64]");
  expect_refused(0, a, Matrix(kWidth, 3), 1, "b[0] has shape [32, 3], expected [32, 2]");
  expect_refused(0, Matrix(65, kInputs), Matrix(kWidth, 65), 1,
                 "a[0] has rank 65, expected 1 to the pool's max_rank of 64");
  expect_refused(0, a, b, INFINITY, "scale is inf, expected a finite number");
  expect_refused(0, a, filled(kWidth, 2, 70000), 1,
                 "b[0] is 70000 at [0, 0], expected a value that is finite in float16");
  EXPECT_EQ(refusal_of([&] { pool.load(0, std::vector<std::optional<AdapterSlice>>()); }),
            "AdapterPool.load: the adapter has 0 slices, expected 1");
}

TEST_P(Pools, ANanIsRefusedInThePoolsOwnType) {
  Matrix a(2, kInputs);
  a[1][63] = NAN;
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    AdapterPool pool(options(dtype));
    GuardedMatrix placed(backend(), dtype, 2, kInputs, {});
    placed.write(a);
    EXPECT_TRUE(refusal_of([&] {
                  load(pool, 0, placed.matrix(), Matrix(kWidth, 2).view());
                }).starts_with("AdapterPool.load: a[0] is nan at [1, 63]"));
  }
}

TEST_P(Pools, RunningOutOfMemoryKeepsTheOldAdapter) {
  PoolOptions limited = options();
  limited.allocator = [](std::size_t bytes, Device device) {
    if (bytes > 4096) throw std::bad_alloc();
    return allocate(bytes, device);
  };
  AdapterPool pool(limited);
  load_ones(pool, 0, 4);
  EXPECT_THROW(load_ones(pool, 0, 64), std::bad_alloc);
  EXPECT_EQ(response(pool, 0), 4);
}

TEST_P(Pools, APreparedAdapterFitsEveryPoolOfItsLayoutAndMayBeDropped) {
  AdapterPool first(options());
  AdapterPool second(options());
  PoolOptions narrow = options();
  narrow.max_rank = 4;
  {
    const Matrix a = filled(5, kInputs, 1);
    const Matrix b = filled(kWidth, 5, 1);
    const PreparedAdapter adapter =
        first.prepare(std::array{std::optional(AdapterSlice{a.view(), b.view(), 1.0F / kInputs})});
    first.load(0, adapter, backend().stream());
    first.load(3, adapter, backend().stream());
    second.load(1, adapter, backend().stream());
    EXPECT_EQ(refusal_of([&] { AdapterPool(narrow).load(0, adapter); }),
              "AdapterPool.load: the prepared adapter's rank is 5, expected 0 to 4");
    EXPECT_TRUE(refusal_of([&] {
                  AdapterPool(options(DType::kFloat32)).load(0, adapter);
                }).starts_with("AdapterPool.load: the adapter was prepared for k 64"));
  }
  first.unload(0, backend().stream());
  EXPECT_EQ(response(first, 3), 5);
  EXPECT_EQ(response(second, 1), 5);
}

TEST_P(Pools, AReservedOneAllocatesOnlyWhenItIsMade) {
  int allocations = 0;
  PoolOptions reserved = options();
  reserved.reserve = true;
  reserved.allocator = [&](std::size_t bytes, Device device) {
    ++allocations;
    return allocate(bytes, device);
  };
  AdapterPool pool(reserved);
  const std::pair at_first(allocations, pool.bytes());
  for (const int rank : {64, 1, 9}) {
    GuardedMatrix a(backend(), DType::kFloat32, rank, kInputs, {3, 1});
    GuardedMatrix b(backend(), DType::kBFloat16, kWidth, rank, {1, 1});
    a.write(filled(rank, kInputs, 1));
    b.write(filled(kWidth, rank, 1));
    const AdapterSlice slice{a.matrix(), b.matrix(), 1.0F / kInputs};
    pool.set(3, std::array{std::optional(slice)}, backend().stream());
    load_ones(pool, 2, 65 - rank);
    EXPECT_EQ(response(pool, 3), rank);
    EXPECT_EQ(response(pool, 2), 65 - rank);
    pool.unload(3, backend().stream());
    EXPECT_TRUE(std::isnan(response(pool, 3)));
  }
  EXPECT_EQ(std::pair(allocations, pool.bytes()), at_first);
}

LINFUSE_ON_EACH_DEVICE(Pools);

TEST(PoolErrors, NameTheOption) {
  const auto refusal = [](const PoolOptions& options) {
    return refusal_of([&] { const AdapterPool pool(options); });
  };
  EXPECT_EQ(refusal({.k = 8, .widths = {8}, .max_rank = 1025}),
            "AdapterPool: max_rank is 1025, expected 1 to 1024");
  EXPECT_EQ(refusal({.k = 8, .widths = {8}, .dtype = DType::kInt8}),
            "AdapterPool: dtype is int8, expected float32, float16 or bfloat16");
  EXPECT_TRUE(refusal({.k = 0, .widths = {8}}).starts_with("AdapterPool: k is 0"));
  EXPECT_TRUE(refusal({.k = 8, .widths = {8, 0}}).starts_with("AdapterPool: a width is 0"));
  EXPECT_TRUE(refusal({.k = 8}).starts_with("AdapterPool: the number of widths is 0"));
  EXPECT_TRUE(refusal({.k = 8, .widths = {8}, .slots = 0}).starts_with("AdapterPool: slots is 0"));
}

}  // namespace
}  // namespace linfuse::test
