// The C API over the C++ one. No exception leaves it.
#include "linfuse/c_api.h"

#include <array>
#include <cstddef>
#include <cstdio>
#include <new>
#include <string>
#include <vector>

#include "c_api/arguments.h"
#include "linfuse/info.h"
#include "linfuse/linear.h"
#include "linfuse/moe.h"

struct linfuse_weight {
  linfuse::Weight weight;
};

struct linfuse_pool {
  linfuse::AdapterPool pool;
};

namespace linfuse::c_api {
namespace {

static_assert(LINFUSE_FORMAT_NF4 == static_cast<int>(Format::kNf4));
static_assert(LINFUSE_WORDS_HIGH_FIRST == static_cast<int>(Words::kHighFirst));
static_assert(LINFUSE_GATE_INTERLEAVED == static_cast<int>(Gate::kInterleaved));
static_assert(LINFUSE_ACTIVATION_GELU_TANH == static_cast<int>(Activation::kGeluTanh));

/// Of a fixed size, so that reporting a lack of memory needs none.
thread_local std::array<char, 1024> last_error{};

linfuse_status report(linfuse_status status, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

template <class Body>
linfuse_status guarded(std::string_view operation, const Body& body) noexcept {
  try {
    body(Arguments(operation));
    return LINFUSE_OK;
  } catch (const InvalidArgument& error) {
    return report(LINFUSE_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return report(LINFUSE_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const DeviceOutOfMemory& error) {
    return report(LINFUSE_OUT_OF_MEMORY, error.what());
  } catch (const DeviceError& error) {
    return report(LINFUSE_DEVICE_ERROR, error.what());
  } catch (const std::exception& error) {
    return report(LINFUSE_INTERNAL_ERROR, error.what());
  }
}

PackOptions pack_options(const Arguments& in, const linfuse_pack_options* pointer, Stream stream) {
  const auto given = in.sized("options", pointer, offsetof(linfuse_pack_options, allocator));
  const auto last_format = static_cast<Format>(formats().size() - 1);
  PackOptions options{.format = in.choice("format", given.format, last_format),
                      .gate = in.choice("gate", given.gate, Gate::kInterleaved),
                      .group_size = given.group_size,
                      .zero_point = given.zero_point != 0,
                      .g_idx = in.optional_view("g_idx", given.g_idx),
                      .stream = stream,
                      .allocator = in.allocator(given.allocator),
                      .words = in.choice("words", given.words, Words::kHighFirst),
                      .k = given.k,
                      .global_scale = in.optional_view("global_scale", given.global_scale),
                      .global_divisor = in.optional_view("global_divisor", given.global_divisor)};
  if (given.device != nullptr) options.device = in.to_device("the result", *given.device);
  if (given.activations != 0 || given.activation_scale != 0) {
    ActivationQuantization activations{in.choice("activations", given.activations, last_format)};
    if (given.activation_scale != 0) activations.scale = static_cast<float>(given.activation_scale);
    options.activations = activations;
  }
  return options;
}

std::optional<AdapterSlice> adapter_slice(const Arguments& in,
                                          const linfuse_adapter_slice* pointer) {
  if (pointer == nullptr) return std::nullopt;
  const auto given = in.sized("a slice", pointer);
  return AdapterSlice{.a = in.view("a", given.a),
                      .b = in.view("b", given.b),
                      .scale = static_cast<float>(given.scale),
                      .gain = in.optional_view("gain", given.gain),
                      .bias = in.optional_view("bias", given.bias)};
}

std::vector<std::optional<AdapterSlice>> adapter_of(const Arguments& in, const AdapterPool& pool,
                                                    const linfuse_adapter_slice* const* slices,
                                                    std::int64_t count) {
  if (count != pool.view().slices) {
    in.fail("count is ", count, ", expected the pool's ", pool.view().slices, " slices");
  }
  std::vector<std::optional<AdapterSlice>> adapter;
  for (const auto* slice : std::span(&in.required("slices", slices), count)) {
    adapter.push_back(adapter_slice(in, slice));
  }
  return adapter;
}

const char* text_of(const Explanation& plan) {
  thread_local std::string text;
  text = "kernel: " + plan.kernel + "\ntiling: " + plan.tiling +
         "\nscratch: " + std::to_string(plan.scratch_bytes) + " bytes\n";
  for (const auto& [kernel, reason] : plan.rejected) {
    text.append("not ").append(kernel).append(": ").append(reason).append("\n");
  }
  return text.c_str();
}

LinearArgs call_of(const Arguments& in, const linfuse_linear_args* pointer) {
  const auto given = in.sized("args", pointer, offsetof(linfuse_linear_args, norm_weight));
  LinearArgs args{.x = in.view("x", given.x),
                  .weight = in.required("weight", given.weight).weight.view(),
                  .out = in.view("out", given.out),
                  .bias = in.optional_view("bias", given.bias),
                  .activation = in.choice("activation", given.activation, Activation::kGeluTanh),
                  .adapter_ids = in.optional_view("adapter_ids", given.adapter_ids),
                  .residual = in.optional_view("residual", given.residual),
                  .batch_invariant = given.batch_invariant != 0};
  if (given.norm_weight != nullptr || given.norm_residual != nullptr || given.norm_sum != nullptr) {
    args.norm = {.weight = in.view("norm_weight", given.norm_weight),
                 .eps = static_cast<float>(given.norm_eps),
                 .residual = in.optional_view("norm_residual", given.norm_residual),
                 .sum = in.optional_view("norm_sum", given.norm_sum)};
  }
  if (given.adapters != nullptr) args.adapters = given.adapters->pool.view();
  return args;
}

AddLoraArgs call_of(const Arguments& in, const linfuse_add_lora_args* pointer) {
  const auto given = in.sized("args", pointer);
  return {.y = in.view("y", given.y),
          .x = in.view("x", given.x),
          .adapters = in.required("adapters", given.adapters).pool.view(),
          .adapter_ids = in.view("adapter_ids", given.adapter_ids)};
}

ExpertLayer expert_layer(const Arguments& in, const std::string& name, const linfuse_weight* weight,
                         const DLTensor* bias, const linfuse_pool* pool) {
  return {in.required(name, weight).weight.view(), in.optional_view(name + "_bias", bias),
          pool != nullptr ? std::optional(pool->pool.view()) : std::nullopt};
}

MoeArgs call_of(const Arguments& in, const linfuse_moe_args* pointer) {
  const auto given = in.sized("args", pointer);
  MoeArgs args{.x = in.view("x", given.x),
               .gate_up = expert_layer(in, "gate_up", given.gate_up, given.gate_up_bias,
                                       given.gate_up_adapters),
               .down = expert_layer(in, "down", given.down, given.down_bias, given.down_adapters),
               .expert_ids = in.view("expert_ids", given.expert_ids),
               .expert_weights = in.view("expert_weights", given.expert_weights),
               .out = in.view("out", given.out),
               .activation = in.choice("activation", given.activation, Activation::kGeluTanh),
               .swiglu = {.beta = static_cast<float>(given.swiglu_beta)},
               .adapter_ids = in.optional_view("adapter_ids", given.adapter_ids),
               .batch_invariant = given.batch_invariant != 0};
  if (given.swiglu_limit != 0) args.swiglu.limit = static_cast<float>(given.swiglu_limit);
  if (given.swiglu_alpha != 0) args.swiglu.alpha = static_cast<float>(given.swiglu_alpha);
  return args;
}

}  // namespace
}  // namespace linfuse::c_api

using namespace linfuse::c_api;

const char* linfuse_version() { return LINFUSE_VERSION; }

const char* linfuse_last_error() { return last_error.data(); }

linfuse_status linfuse_pack(const DLTensor* weight, const linfuse_pack_options* options,
                            void* stream, linfuse_weight** result) {
  return guarded("pack", [&](const Arguments& in) {
    linfuse_weight*& handle = in.required("result", result);
    handle = new linfuse_weight{pack(in.view("weight", weight), pack_options(in, options, stream))};
  });
}

linfuse_status linfuse_pack_quantized(const DLTensor* codes, const DLTensor* scales,
                                      const DLTensor* zeros, const linfuse_pack_options* options,
                                      void* stream, linfuse_weight** result) {
  return guarded("pack_quantized", [&](const Arguments& in) {
    linfuse_weight*& handle = in.required("result", result);
    const auto packing = pack_options(in, options, stream);
    DLTensor bits = in.required("codes", codes);
    // Files hold the 4-bit floats in unsigned bytes. An integer code's sign would matter.
    const bool is_float = linfuse::formats()[static_cast<int>(packing.format)].group_size != 0;
    if (is_float && bits.dtype.code == kDLUInt) bits.dtype.code = kDLInt;
    handle = new linfuse_weight{pack_quantized(in.view("codes", &bits), in.view("scales", scales),
                                               in.optional_view("zeros", zeros), packing)};
  });
}

void linfuse_weight_destroy(linfuse_weight* weight) { delete weight; }

linfuse_status linfuse_pool_create(const linfuse_pool_options* options, void* stream,
                                   linfuse_pool** result) {
  return guarded("AdapterPool", [&](const Arguments& in) {
    linfuse_pool*& handle = in.required("result", result);
    const auto given = in.sized("options", options, offsetof(linfuse_pool_options, allocator));
    in.range("slices", given.slices, 1, linfuse::kMaxPoolSlices);
    const std::int64_t* widths = &in.required("widths", given.widths);
    handle =
        new linfuse_pool{linfuse::AdapterPool({.k = given.k,
                                               .widths = {widths, widths + given.slices},
                                               .slots = given.slots,
                                               .max_rank = given.max_rank,
                                               .dtype = in.to_dtype("dtype", given.dtype),
                                               .device = in.to_device("the pool", given.device),
                                               .stream = stream,
                                               .allocator = in.allocator(given.allocator),
                                               .reserve = given.reserve != 0,
                                               .experts = given.experts})};
  });
}

linfuse_status linfuse_pool_load(linfuse_pool* pool, int64_t slot,
                                 const linfuse_adapter_slice* const* slices, int64_t count,
                                 void* stream) {
  return guarded("AdapterPool.load", [&](const Arguments& in) {
    linfuse::AdapterPool& target = in.required("pool", pool).pool;
    target.load(slot, adapter_of(in, target, slices, count), stream);
  });
}

linfuse_status linfuse_pool_set(linfuse_pool* pool, int64_t slot,
                                const linfuse_adapter_slice* const* slices, int64_t count,
                                void* stream) {
  return guarded("AdapterPool.set", [&](const Arguments& in) {
    linfuse::AdapterPool& target = in.required("pool", pool).pool;
    target.set(slot, adapter_of(in, target, slices, count), stream);
  });
}

linfuse_status linfuse_pool_unload(linfuse_pool* pool, int64_t slot, void* stream) {
  return guarded("AdapterPool.unload",
                 [&](const Arguments& in) { in.required("pool", pool).pool.unload(slot, stream); });
}

void linfuse_pool_destroy(linfuse_pool* pool) { delete pool; }

linfuse_status linfuse_linear_scratch_bytes(const linfuse_linear_args* args, size_t* bytes) {
  return guarded("linear", [&](const Arguments& in) {
    in.required("bytes", bytes) = linfuse::Plan(call_of(in, args)).scratch_bytes();
  });
}

linfuse_status linfuse_linear(const linfuse_linear_args* args, void* scratch, size_t scratch_bytes,
                              void* stream) {
  return guarded("linear", [&](const Arguments& in) {
    linfuse::Plan(call_of(in, args)).run({scratch, scratch_bytes}, stream);
  });
}

linfuse_status linfuse_add_lora_scratch_bytes(const linfuse_add_lora_args* args, size_t* bytes) {
  return guarded("add_lora", [&](const Arguments& in) {
    in.required("bytes", bytes) = linfuse::Plan(call_of(in, args)).scratch_bytes();
  });
}

linfuse_status linfuse_add_lora(const linfuse_add_lora_args* args, void* scratch,
                                size_t scratch_bytes, void* stream) {
  return guarded("add_lora", [&](const Arguments& in) {
    linfuse::Plan(call_of(in, args)).run({scratch, scratch_bytes}, stream);
  });
}

linfuse_status linfuse_linear_max_scratch_bytes(const linfuse_linear_args* args, size_t* bytes) {
  return guarded("linear", [&](const Arguments& in) {
    in.required("bytes", bytes) = max_scratch_bytes(call_of(in, args));
  });
}

linfuse_status linfuse_add_lora_max_scratch_bytes(const linfuse_add_lora_args* args,
                                                  size_t* bytes) {
  return guarded("add_lora", [&](const Arguments& in) {
    in.required("bytes", bytes) = max_scratch_bytes(call_of(in, args));
  });
}

linfuse_status linfuse_linear_explain(const linfuse_linear_args* args, const char** text) {
  return guarded("linear", [&](const Arguments& in) {
    in.required("text", text) = text_of(explain(call_of(in, args)));
  });
}

linfuse_status linfuse_add_lora_explain(const linfuse_add_lora_args* args, const char** text) {
  return guarded("add_lora", [&](const Arguments& in) {
    in.required("text", text) = text_of(explain(call_of(in, args)));
  });
}

linfuse_status linfuse_moe_scratch_bytes(const linfuse_moe_args* args, size_t* bytes) {
  return guarded("moe", [&](const Arguments& in) {
    in.required("bytes", bytes) = linfuse::Plan(call_of(in, args)).scratch_bytes();
  });
}

linfuse_status linfuse_moe_max_scratch_bytes(const linfuse_moe_args* args, size_t* bytes) {
  return guarded("moe", [&](const Arguments& in) {
    in.required("bytes", bytes) = max_scratch_bytes(call_of(in, args));
  });
}

linfuse_status linfuse_moe(const linfuse_moe_args* args, void* scratch, size_t scratch_bytes,
                           void* stream) {
  return guarded("moe", [&](const Arguments& in) {
    linfuse::Plan(call_of(in, args)).run({scratch, scratch_bytes}, stream);
  });
}

linfuse_status linfuse_moe_explain(const linfuse_moe_args* args, const char** text) {
  return guarded("moe", [&](const Arguments& in) {
    in.required("text", text) = text_of(explain(call_of(in, args)));
  });
}
