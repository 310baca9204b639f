// The layer as its formula reads. It takes every problem.
#include "adapters/lora_element.h"
#include "core/epilogue.h"
#include "core/scratch.h"
#include "cpu/base_input.h"
#include "cpu/kernels.h"
#include "cpu/norm.h"
#include "formats/codes.h"
#include "formats/weight_element.h"

namespace linfuse::cpu {
namespace {

float* carve_shrunk(const Problem& problem, ScratchCarver& carver) {
  return carver.take<float>(shrunk_index(problem.adapters, problem.tokens, 0));
}

std::int64_t id_of(const Problem& problem, std::int64_t token) {
  return problem.has_adapters() ? problem.adapters.id(token) : -1;
}

void shrink(const Problem& problem, float* shrunk, std::int64_t token) {
  const std::int64_t id = id_of(problem, token);
  if (id < 0) return;
  for (int slice = 0; slice < problem.adapters.slices; ++slice) {
    const SliceEntry& entry = slot_entries(problem.adapters, id)[slice];
    for (int r = 0; r < entry.rank; ++r) {
      float sum = 0.0F;
      for (std::int64_t k = 0; k < problem.k; ++k) {
        sum += problem.x.load(token, k) *
               load_float(entry.a, problem.x.dtype, r * a_stride(problem.k) + k);
      }
      shrunk[shrunk_index(problem.adapters, token, slice) + r] = sum;
    }
  }
}

float base_product(const Problem& problem, std::int64_t token, std::int64_t row) {
  if (!problem.has_base()) return 0.0F;
  const WeightRow weights(problem.weight, problem.x.dtype, row);
  const bool quantized = problem.weight.quantizes_inputs;
  const std::int64_t span = problem.weight.input_span(problem.k);
  double total = 0.0;
  for (std::int64_t first = 0; first < problem.k; first += span) {
    const Range inputs = Range{0, problem.k}.piece(first, span);
    const float scale = quantized ? input_scale(problem, token, inputs) : 1.0F;
    double sum = 0.0;  // exact for int8 inputs
    for (std::int64_t k = first; k < inputs.end; ++k) {
      const float input = problem.x.load(token, k);
      sum += (quantized ? nearest_code(problem.weight.format, input / scale) : input) *
             weights.unscaled(k);
    }
    total += sum * scale;
  }
  return static_cast<float>(total * weights.scale());
}

void compute(const Problem& problem, const float* shrunk, std::int64_t token, std::int64_t column) {
  const std::int64_t id = id_of(problem, token);
  if (id < 0 && !problem.has_base()) return;
  const float value = output_element(problem, token, column, [&](std::int64_t row) {
    const float base = base_product(problem, token, row);
    return id < 0 ? base : adapted_element(problem, shrunk, id, token, row, base);
  });
  problem.out.store(token, column, value);
}

Offer offer(const Problem& problem, const DeviceInfo& device) {
  ScratchCarver carver;
  const NormedInputs normed(problem, carver);
  carve_shrunk(problem, carver);
  return {.tiling = {.workers = device.processors}, .scratch_bytes = carver.bytes()};
}

void run(const Problem& given, const DeviceInfo& /*device*/, const Tiling& tiling, void* scratch,
         Stream /*stream*/) {
  ScratchCarver carver(scratch);
  const Problem problem = NormedInputs(given, carver).fill(given, tiling.workers);
  float* shrunk = carve_shrunk(problem, carver);
  const std::int64_t columns = problem.columns();
#pragma omp parallel num_threads(tiling.workers)
  {
#pragma omp for schedule(static)
    for (std::int64_t token = 0; token < problem.tokens; ++token) shrink(problem, shrunk, token);
#pragma omp for schedule(static)
    for (std::int64_t index = 0; index < problem.tokens * columns; ++index) {
      compute(problem, shrunk, index / columns, index % columns);
    }
  }
}

}  // namespace

const Kernel kReference{"cpu_reference", DeviceType::kCpu, offer, run};

}  // namespace linfuse::cpu
