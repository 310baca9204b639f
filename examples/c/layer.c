/* An int8 layer on the CPU, for one token with an adapter and one without. */
#include <linfuse/c_api.h>
#include <stdio.h>
#include <stdlib.h>

static const DLDevice kCpu = {kDLCPU, 0};
static const DLDataType kFloat32 = {kDLFloat, 32, 1};

static void check(linfuse_status status) {
  if (status == LINFUSE_OK) return;
  fprintf(stderr, "%s\n", linfuse_last_error());
  exit(EXIT_FAILURE);
}

static DLTensor matrix(float* data, int64_t* shape) {
  return (DLTensor){.data = data, .device = kCpu, .ndim = 2, .dtype = kFloat32, .shape = shape};
}

int main(void) {
  const DLTensor w = matrix((float[]){127, 0, 1, 0, -127, 2}, (int64_t[]){2, 3});
  const linfuse_pack_options int8 = {.struct_size = sizeof int8, .format = LINFUSE_FORMAT_INT8};
  linfuse_weight* weight = NULL;
  check(linfuse_pack(&w, &int8, NULL, &weight));

  const linfuse_pool_options options = {.struct_size = sizeof options,
                                        .k = 3,
                                        .widths = (int64_t[]){2},
                                        .slices = 1,
                                        .slots = 4,
                                        .max_rank = 8,
                                        .device = kCpu,
                                        .dtype = kFloat32};
  linfuse_pool* pool = NULL;
  check(linfuse_pool_create(&options, NULL, &pool));
  const DLTensor a = matrix((float[]){1, 1, 1}, (int64_t[]){1, 3});
  const DLTensor b = matrix((float[]){10, 100}, (int64_t[]){2, 1});
  const linfuse_adapter_slice slice = {.struct_size = sizeof slice, .a = &a, .b = &b, .scale = 0.5};
  check(linfuse_pool_load(pool, 2, (const linfuse_adapter_slice*[]){&slice}, 1, NULL));

  float y[4];
  const DLTensor x = matrix((float[]){1, 2, 3, 1, 2, 3}, (int64_t[]){2, 3});
  const DLTensor out = matrix(y, (int64_t[]){2, 2});
  const DLTensor ids = {.data = (int32_t[]){2, -1},
                        .device = kCpu,
                        .ndim = 1,
                        .dtype = {kDLInt, 32, 1},
                        .shape = (int64_t[]){2}};
  const linfuse_linear_args args = {.struct_size = sizeof args,
                                    .x = &x,
                                    .weight = weight,
                                    .out = &out,
                                    .adapters = pool,
                                    .adapter_ids = &ids,
                                    .activation = LINFUSE_ACTIVATION_RELU};
  size_t bytes = 0;
  check(linfuse_linear_scratch_bytes(&args, &bytes));
  void* scratch = malloc(bytes);
  check(linfuse_linear(&args, scratch, bytes, NULL));
  printf("with the adapter: %g %g; without: %g %g\n", y[0], y[1], y[2], y[3]);

  free(scratch);
  linfuse_pool_destroy(pool);
  linfuse_weight_destroy(weight);
  return y[0] == 160 && y[1] == 52 && y[2] == 130 && y[3] == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
