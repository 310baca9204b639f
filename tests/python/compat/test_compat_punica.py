import pytest
import torch
from bounds import assert_rounded_once

from linfuse.compat import punica

WIDTHS = [
    *(128, 256, 512, 1024, 1280, 2048, 2560, 2752, 3072, 3456, 3584, 4096, 5120, 5504),
    *(5632, 6912, 7168, 8192, 9216, 10240, 11008, 13824, 14336, 32000, 32256, 32512, 32768, 33024),
]
TOLERANCES = {torch.float16: (5e-3, 5e-3), torch.bfloat16: (3e-2, 2e-2)}
SCALE = 0.123


class Call:
    def __init__(self, device, dtype, k, n, rank=8, tokens=32, layers=1, least_id=0):
        def normal(*shape):
            return torch.randn(shape, dtype=dtype, device=device)

        self.a, self.b = normal(4, layers, rank, k), normal(4, layers, n, rank)
        self.x, self.y = normal(tokens, k), normal(tokens, n)
        self.ids = torch.randint(least_id, 4, (tokens,), device=device)

    def arguments(self, layer=0):
        return self.x, self.a, self.b, self.ids, layer, SCALE

    def delta(self, layer=0, convert=torch.Tensor.float):
        x, a, b = convert(self.x), convert(self.a[:, layer]), convert(self.b[:, layer])
        every_slot = SCALE * (x @ a.mT) @ b.mT
        chosen = every_slot[self.ids.clamp(min=0), torch.arange(len(x))]
        return chosen * (self.ids >= 0)[:, None]

    def check(self, y, layer=0):
        exact = self.y.double() + self.delta(layer, torch.Tensor.double)
        magnitude = self.y.abs() + self.delta(layer, lambda t: t.double().abs())
        assert_rounded_once(y, exact, magnitude)


def assert_upstream_close(out, reference):
    rtol, atol = TOLERANCES[out.dtype]
    error = (reference.to(out.dtype).float() - out.float()).abs()
    assert (error <= atol + rtol * out.float().abs()).all()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("k", WIDTHS)
def test_upstream_whole_rows(device, k, dtype):
    for n in WIDTHS:
        torch.manual_seed(0xABCDABCD987)
        call = Call(device, dtype, k, n)
        y = call.y.clone()
        assert punica.add_lora(y, *call.arguments()) is None
        assert_upstream_close(y, call.y + call.delta())


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("k", WIDTHS)
def test_upstream_slices(device, k, dtype):
    for size in 1024, 3072, 11008:
        torch.manual_seed(0xABCDABCD987)
        calls = [Call(device, dtype, k, size) for _ in range(3)]
        y = torch.cat([call.y for call in calls], dim=1)
        for index, call in enumerate(calls):
            call.x, call.ids = calls[0].x, calls[0].ids
            punica.add_lora_slice(y, *call.arguments(), index * size, size)
        for third, call in zip(y.split(size, dim=1), calls, strict=True):
            assert_upstream_close(third, call.y + call.delta())


@pytest.mark.parametrize("dtype", [*TOLERANCES, torch.float32])
@pytest.mark.parametrize("tokens", [1, 64, 65, 257])
@pytest.mark.parametrize(
    ("k", "n", "rank"),
    [(1, 1, 1), (131, 77, 3), (256, 520, 16), (4104, 40, 40), (64, 1500, 1024), (16, 24, 1030)],
)
def test_any_shape_with_layers_and_rows_without_an_adapter(device, dtype, tokens, k, n, rank):
    call = Call(device, dtype, k, n, rank, tokens, layers=3, least_id=-2)
    for ids in call.ids, call.ids.sort().values.int():
        call.ids = ids
        y = call.y.clone()
        punica.add_lora(y, *call.arguments(layer=2))
        call.check(y, layer=2)
        assert torch.equal(y[ids < 0], call.y[ids < 0])


def test_a_slice_leaves_the_other_columns_alone(device):
    call = Call(device, torch.float16, 72, 33)
    y = torch.nn.functional.pad(call.y, (5, 9), value=7)
    punica.add_lora_slice(y, *call.arguments(), 5, 33)
    call.check(y[:, 5:38])
    assert (y[:, :5] == 7).all()
    assert (y[:, 38:] == 7).all()


def test_a_buffer_is_added_to_and_two_bgmv_make_the_same_result(device):
    call = Call(device, torch.bfloat16, 512, 256)
    y, buffer = call.y.clone(), torch.zeros(32, 8, device=device)
    punica.add_lora(y, *call.arguments(), buffer=buffer)
    call.check(y)
    once = buffer.clone()
    punica.add_lora(call.y.clone(), *call.arguments(), buffer=buffer)
    assert torch.equal(buffer, 2 * once)

    shrunk, steps = torch.zeros_like(buffer), torch.cat([call.y, call.y], dim=1)
    punica.bgmv(shrunk, call.x, call.a, call.ids, 0, 1.0)
    punica.dispatch_bgmv_low_level(steps, shrunk, call.b, call.ids, 0, SCALE, 256, 256)
    assert torch.equal(steps, torch.cat([call.y, y], dim=1))


@pytest.mark.parametrize("tokens", [32, 300])
def test_a_nan_adapter_reaches_only_its_rows(device, tokens):
    call = Call(device, torch.float16, 256, 256, tokens=tokens)
    call.ids = call.ids.sort().values
    call.a[1], call.b[2] = torch.nan, torch.nan
    punica.add_lora(call.y, *call.arguments())
    assert torch.equal(call.y.isnan().any(dim=1), (call.ids == 1) | (call.ids == 2))


def test_an_id_past_the_slots_is_loud(device):
    call = Call(device, torch.float16, 64, 64)
    call.ids[5] = 4
    y = call.y.clone()
    if device == "cpu":
        with pytest.raises(ValueError, match="indicies is 4 for token 5"):
            punica.add_lora(y, *call.arguments())
        assert torch.equal(y, call.y)
    else:
        punica.add_lora(y, *call.arguments())
        assert y[5].isnan().all()
        assert y.isnan().sum() == 64


def test_a_captured_graph_reads_the_weights_in_place(gpu):
    call = Call(gpu, torch.float16, 512, 512)
    y, graph = call.y.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call.a.neg_()
        y.copy_(call.y)
        punica.add_lora(y, *call.arguments())
    for _ in range(3):
        call.b.normal_()
        call.ids.random_(-1, 4)
        graph.replay()
        call.check(y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"layer_idx": 1}, "layer_idx is 1"),
        (lambda c: {"layer_idx": -1}, "layer_idx is -1"),
        (lambda c: {"y_offset": 1}, "y_offset is 1 and y_slice_size 48"),
        (lambda c: {"y_slice_size": 40}, r"y has shape \[32, 40\], expected \[32, 48\]"),
        (lambda c: {"wa_t_all": c.a[0]}, "wa_t_all has shape"),
        (lambda c: {"wa_t_all": c.a[:, :, :4]}, r"wa_t_all\[:, layer_idx\] has shape \[4, 4, 64\]"),
        (lambda c: {"indicies": c.ids[1:]}, r"add_lora_slice: indicies has shape \[31\]"),
        (lambda c: {"indicies": c.ids.float()}, "indicies is float32"),
        (lambda c: {"buffer": c.x[:, :8]}, "buffer overlaps x"),
        (lambda c: {"x": c.x.double()}, "x has dtype Double"),
    ],
)
def test_a_bad_argument_leaves_y_untouched(device, change, message):
    call = Call(device, torch.float16, 64, 48)
    names = "x", "wa_t_all", "wb_t_all", "indicies", "layer_idx", "scale"
    arguments = dict(zip(names, call.arguments(), strict=True), y_offset=0, y_slice_size=48)
    y = call.y.clone()
    with pytest.raises(ValueError, match=message):
        punica.add_lora_slice(y, **{**arguments, **change(call)})
    assert torch.equal(y, call.y)


def test_it_compiles(device):
    call = Call(device, torch.float16, 64, 48)
    y = call.y.clone()
    torch.compile(punica.add_lora, backend="aot_eager", fullgraph=True)(y, *call.arguments())
    call.check(y)
