// A partition's call as the arguments of `linear` or `matmul`.
#pragma once

#include <functional>
#include <vector>

#include "graph/body.h"
#include "linfuse/borrowed_lora.h"
#include "linfuse/matmul.h"
#include "linfuse/program.h"

namespace linfuse::graph {

using Views = std::function<TensorView(Value)>;

/// Every value that the call reads, once each.
std::vector<Value> operands_of(const Call& call);

/// A branch's weight as [N, K], from the view of its value.
TensorView weight_rows(const Branch& branch, const TensorView& view);

/// Without its leading axes of one element.
TensorView bias_vector(TensorView bias);

/// All but x, the weight, the bias, the residual and the output.
AdaptedLinearArgs adapter_args(const Call& call, const Views& views,
                               const std::vector<std::int64_t>& widths);

/// `scale_views` gives the scales in fp32.
MatmulArgs matmul_args(const Call& call, const Views& views, const Views& scale_views,
                       const TensorView& out);

/// Throws the planner's InvalidArgument if it could not run `call` to give `result`.
void ask_planner(const Body& body, Device device, const Call& call, Value result);

}  // namespace linfuse::graph
