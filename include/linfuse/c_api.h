/* The C API: linear.h and moe.h over DLPack tensors, on the caller's stream and scratch.
 *
 * Set each struct's `struct_size` to its sizeof and zero the fields that you don't use. Fields are
 * only ever added at the end, so a program keeps working with later libraries. A `stream` is a
 * cudaStream_t, which the CPU ignores. A call that fails changes nothing. */
#pragma once

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#include "linfuse/export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum linfuse_status {
  LINFUSE_OK = 0,
  LINFUSE_INVALID_ARGUMENT = 1,
  LINFUSE_OUT_OF_MEMORY = 2,
  LINFUSE_DEVICE_ERROR = 3,
  LINFUSE_INTERNAL_ERROR = 4
} linfuse_status;

enum {
  LINFUSE_FORMAT_DENSE = 0,
  LINFUSE_FORMAT_INT8 = 1,
  LINFUSE_FORMAT_INT4 = 2,
  LINFUSE_FORMAT_FP8 = 3,
  LINFUSE_FORMAT_MXFP4 = 4,
  LINFUSE_FORMAT_NVFP4 = 5,
  LINFUSE_FORMAT_NF4 = 6
};

enum { LINFUSE_GATE_NONE = 0, LINFUSE_GATE_STACKED = 1, LINFUSE_GATE_INTERLEAVED = 2 };

enum {
  LINFUSE_ACTIVATION_NONE = 0,
  LINFUSE_ACTIVATION_RELU = 1,
  LINFUSE_ACTIVATION_SILU = 2,
  LINFUSE_ACTIVATION_GELU = 3,
  LINFUSE_ACTIVATION_GELU_TANH = 4
};

/* How a checkpoint packs its codes: `Words` in weight.h has the layouts. */
enum {
  LINFUSE_WORDS_NONE = 0,
  LINFUSE_WORDS_COMPRESSED_TENSORS = 1,
  LINFUSE_WORDS_GPTQ = 2,
  LINFUSE_WORDS_AWQ = 3,
  LINFUSE_WORDS_LOW_FIRST = 4,
  LINFUSE_WORDS_HIGH_FIRST = 5
};

typedef struct linfuse_weight linfuse_weight;
typedef struct linfuse_pool linfuse_pool;

LINFUSE_API const char* linfuse_version(void);
/* Why this thread's latest failed call failed. The text lasts until its next failure. */
LINFUSE_API const char* linfuse_last_error(void);

/* An engine's own allocator. It is copied, and `context` must outlive what was made with it. */
typedef struct linfuse_allocator {
  size_t struct_size;
  void* context;
  /* Returns memory aligned to 16 bytes, or NULL if there is none. `bytes` is never 0. */
  void* (*allocate)(void* context, size_t bytes, DLDevice device);
  void (*release)(void* context, void* memory, size_t bytes, DLDevice device);
} linfuse_allocator;

typedef struct linfuse_pack_options {
  size_t struct_size;
  int32_t format;
  int32_t gate;
  int64_t group_size;                 /* 0 for the format's own, or one scale a row */
  int32_t zero_point;                 /* for linfuse_pack: whether to fit zero points */
  int32_t activations;                /* W8A8: the format of x's codes, which is `format` */
  double activation_scale;            /* 0 gives each token its own */
  const DLTensor* g_idx;              /* for linfuse_pack_quantized: the group of each input */
  const DLDevice* device;             /* where the result lives; by default, with the source */
  const linfuse_allocator* allocator; /* by default, aligned `new` or cudaMalloc */
  int64_t k; /* for linfuse_pack_quantized: K, if the last words are not full */
  int32_t words;
  /* For linfuse_pack_quantized and NVFP4: `PackOptions` in weight.h has the meanings. */
  const DLTensor* global_scale;
  const DLTensor* global_divisor;
} linfuse_pack_options;

/* Packs `weight` [N, K] or [E, N, K]. A dense result shares a row-major `weight` on the same
 * device, which must then outlive it. Synchronises the stream. */
LINFUSE_API linfuse_status linfuse_pack(const DLTensor* weight, const linfuse_pack_options* options,
                                        void* stream, linfuse_weight** result);
/* Keeps another tool's codes exactly: W = (codes - zeros) * scales. `zeros` may be NULL.
 * A 4-bit float's codes may be uint8. Scales are values, so decode MXFP4's exponents first. */
LINFUSE_API linfuse_status linfuse_pack_quantized(const DLTensor* codes, const DLTensor* scales,
                                                  const DLTensor* zeros,
                                                  const linfuse_pack_options* options, void* stream,
                                                  linfuse_weight** result);
/* Both destroy functions take NULL. No call or graph may still be using the handle. */
LINFUSE_API void linfuse_weight_destroy(linfuse_weight* weight);

typedef struct linfuse_pool_options {
  size_t struct_size;
  int64_t k;
  const int64_t* widths; /* of `slices` consecutive ranges of W's rows */
  int64_t slices;
  int64_t slots;
  int64_t max_rank;
  DLDevice device;
  DLDataType dtype; /* that of x */
  const linfuse_allocator* allocator;
  int32_t reserve; /* whether to take every slot's memory at once, as linfuse_pool_set needs */
  int64_t experts; /* for linfuse_moe; a and b then have a first axis of that size, or of 1 */
} linfuse_pool_options;

typedef struct linfuse_adapter_slice {
  size_t struct_size;
  const DLTensor* a;    /* [rank, K] */
  const DLTensor* b;    /* [width, rank] */
  double scale;         /* required: at 0 the adapter adds nothing */
  const DLTensor* gain; /* optional [width]: DoRA's factor on the product with its adapter */
  const DLTensor* bias; /* optional [width] */
} linfuse_adapter_slice;

LINFUSE_API linfuse_status linfuse_pool_create(const linfuse_pool_options* options, void* stream,
                                               linfuse_pool** result);
/* Copies an adapter into `slot`. `slices` has a pointer for each slice of the pool, NULL to skip
 * it. Loading and unloading synchronise the stream; no other stream may be using the slot. */
LINFUSE_API linfuse_status linfuse_pool_load(linfuse_pool* pool, int64_t slot,
                                             const linfuse_adapter_slice* const* slices,
                                             int64_t count, void* stream);
/* The same with no allocation and no wait, from factors on the pool's device or pinned, which must
 * last until the stream has read them. There is no gain or bias. A slice with a value that is not
 * finite makes NaN of its own tokens' outputs. */
LINFUSE_API linfuse_status linfuse_pool_set(linfuse_pool* pool, int64_t slot,
                                            const linfuse_adapter_slice* const* slices,
                                            int64_t count, void* stream);
LINFUSE_API linfuse_status linfuse_pool_unload(linfuse_pool* pool, int64_t slot, void* stream);
LINFUSE_API void linfuse_pool_destroy(linfuse_pool* pool);

typedef struct linfuse_linear_args {
  size_t struct_size;
  const DLTensor* x; /* [..., K] */
  const linfuse_weight* weight;
  const DLTensor* out; /* [..., N], or [..., N / 2] for a gated weight */
  /* The rest are optional. */
  const DLTensor* bias;
  const DLTensor* residual;
  const linfuse_pool* adapters;
  const DLTensor* adapter_ids; /* int32 or int64, one per token; negative for no adapter */
  int32_t activation;
  /* RMSNorm in front of the layer: `InputNorm` in linear.h has the meanings. */
  const DLTensor* norm_weight;
  double norm_eps; /* required with norm_weight */
  const DLTensor* norm_residual;
  const DLTensor* norm_sum;
  int32_t batch_invariant;
} linfuse_linear_args;

typedef struct linfuse_add_lora_args {
  size_t struct_size;
  const DLTensor* y; /* [..., N], to which the adapters' part is added */
  const DLTensor* x;
  const linfuse_pool* adapters;
  const DLTensor* adapter_ids;
} linfuse_add_lora_args;

/* `scratch` is on x's device, aligned to 16 bytes, and apart from every tensor. These four never
 * synchronise or allocate on the device, so they may be captured in a CUDA graph. */
LINFUSE_API linfuse_status linfuse_linear_scratch_bytes(const linfuse_linear_args* args,
                                                        size_t* bytes);
LINFUSE_API linfuse_status linfuse_linear(const linfuse_linear_args* args, void* scratch,
                                          size_t scratch_bytes, void* stream);
LINFUSE_API linfuse_status linfuse_add_lora_scratch_bytes(const linfuse_add_lora_args* args,
                                                          size_t* bytes);
LINFUSE_API linfuse_status linfuse_add_lora(const linfuse_add_lora_args* args, void* scratch,
                                            size_t scratch_bytes, void* stream);

/* The most scratch that the call needs on any leading part of its tokens: fewer may need more.
 * These plan every count, at a few microseconds each, and read no tensor. */
LINFUSE_API linfuse_status linfuse_linear_max_scratch_bytes(const linfuse_linear_args* args,
                                                            size_t* bytes);
LINFUSE_API linfuse_status linfuse_add_lora_max_scratch_bytes(const linfuse_add_lora_args* args,
                                                              size_t* bytes);

/* The kernel that a call would run, its tiling, its scratch, and why each other kernel was not
 * chosen, as lines for people. The text lasts until this thread's next explanation. */
LINFUSE_API linfuse_status linfuse_linear_explain(const linfuse_linear_args* args,
                                                  const char** text);
LINFUSE_API linfuse_status linfuse_add_lora_explain(const linfuse_add_lora_args* args,
                                                    const char** text);

/* `MoeArgs` in moe.h has the meanings. */
typedef struct linfuse_moe_args {
  size_t struct_size;
  const DLTensor* x;              /* [..., H] */
  const linfuse_weight* gate_up;  /* [E, 2I, H] with a gate */
  const linfuse_weight* down;     /* [E, H, I] */
  const DLTensor* expert_ids;     /* int32 or int64 [..., choices]; negative for no expert */
  const DLTensor* expert_weights; /* [..., choices] */
  const DLTensor* out;            /* [..., H] */
  int32_t activation;
  /* The rest are optional. */
  int32_t batch_invariant;
  const DLTensor* gate_up_bias;
  const DLTensor* down_bias;
  const linfuse_pool* gate_up_adapters;
  const linfuse_pool* down_adapters;
  const DLTensor* adapter_ids;
  double swiglu_limit; /* 0 for none */
  double swiglu_alpha; /* 0 for 1 */
  double swiglu_beta;
} linfuse_moe_args;

/* As for linfuse_linear. */
LINFUSE_API linfuse_status linfuse_moe_scratch_bytes(const linfuse_moe_args* args, size_t* bytes);
LINFUSE_API linfuse_status linfuse_moe_max_scratch_bytes(const linfuse_moe_args* args,
                                                         size_t* bytes);
LINFUSE_API linfuse_status linfuse_moe(const linfuse_moe_args* args, void* scratch,
                                       size_t scratch_bytes, void* stream);
LINFUSE_API linfuse_status linfuse_moe_explain(const linfuse_moe_args* args, const char** text);

#ifdef __cplusplus
}
#endif
