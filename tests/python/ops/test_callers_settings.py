"""A call leaves the settings of its thread as the caller made them, and heeds them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from exact_layer import ExactLayer, assert_equal

import linfuse


def on_a_new_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_new_thread_has_pytorch_s_number_of_threads(threads):
    x, w, out = torch.ones(64, 1024), torch.ones(4096, 1024), torch.empty(64, 4096)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        tiling = on_a_new_thread(lambda: linfuse.explain(x, w, out=out).tiling)
    finally:
        torch.set_num_threads(before)
    assert f"workers={threads}" in tiling.split()


def succeeded(result):
    status, *values = result
    assert status == 0
    return values[0] if len(values) == 1 else values


@pytest.mark.parametrize("tokens", [3, 300])
def test_a_green_context_stays_current(gpu, tokens):
    driver = pytest.importorskip("cuda.bindings.driver")
    layer = ExactLayer(gpu)
    x, ids = layer.inputs(tokens)
    device = succeeded(driver.cuDeviceGet(x.device.index))
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = succeeded(driver.cuDeviceGetDevResource(device, kind))
    parts, *_ = succeeded(driver.cuDevSmResourceSplitByCount(1, whole, 0, 32))
    resources = succeeded(driver.cuDevResourceGenerateDesc(parts, 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = succeeded(driver.cuGreenCtxCreate(resources, device, flags))
    context = succeeded(driver.cuCtxFromGreenCtx(green))
    out, product = x.new_empty(tokens, layer.n), x.new_empty(tokens, layer.n)
    torch.cuda.synchronize()

    def call():
        succeeded(driver.cuCtxSetCurrent(context))
        layer.call(x, ids, out=out)
        linfuse.linear(x, layer.matrix, out=product, kernel="cuda_cublaslt")
        succeeded(driver.cuCtxSynchronize())
        return succeeded(driver.cuCtxGetCurrent())

    try:
        assert int(on_a_new_thread(call)) == int(context)
    finally:
        succeeded(driver.cuGreenCtxDestroy(green))
    assert_equal(out, layer.expected(x, ids))
    assert_equal(product, x.double() @ layer.matrix.double().T)
