"""kernel="NAME#3" forces the tiling that a cost model ranks third, for bench/fit_cost_models.py."""

import pytest
import torch
from exact_layer import ExactLayer, assert_equal

import linfuse
from linfuse._native import kernel_names


@pytest.mark.parametrize(
    ("kernel", "tokens"), [("cuda_decode_deep", 5), ("cuda_decode_wide", 24), ("cuda_wgmma", 100)]
)
def test_the_best_ranked_tilings_are_exact(gpu, kernel, tokens):
    if torch.cuda.get_device_capability() != (9, 0) or "cuda_wgmma" not in kernel_names():
        pytest.skip("the cost models are an H100's")
    layer = ExactLayer(gpu, k=4096, widths=(512, 256))
    x, ids = layer.inputs(tokens)

    def tiling(name):
        options = {"adapters": layer.pool, "adapter_ids": ids, "kernel": name}
        return linfuse.explain(x, layer.weight, layer.bias, **options).tiling

    names = [f"{kernel}#{rank}" for rank in (1, 2, 3)]
    assert tiling(names[0]) == tiling(kernel)
    assert len({tiling(name) for name in names}) == 3
    for name in names:
        assert_equal(layer.call(x, ids, kernel=name), layer.expected(x, ids))


def test_a_kernel_with_no_model_has_none():
    layer = ExactLayer("cpu")
    with pytest.raises(ValueError, match="'cpu_reference#1' cannot run this call: has 0 ranked"):
        layer.call(*layer.inputs(2), kernel="cpu_reference#1")
