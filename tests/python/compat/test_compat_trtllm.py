import pytest
import torch
from bounds import assert_rounded_once

from linfuse.compat.trtllm import lora_plugin

CONTEXT, GENERATION = 0, 1


def host(values):
    return torch.tensor(values, dtype=torch.int32)


class Module:
    """Each request's own stacks of A and B, and the tables that point at them."""

    def __init__(self, x, n, ranks, transb=True, stacked=1, table_width=2):
        def normal(*shape):
            return torch.randn(shape).to(x.device, x.dtype) * 0.1

        self.n, self.ranks, self.transb = n, host(ranks), transb
        sizes = [max(rank, 0) for rank in ranks]
        self.factors = [(normal(stacked, r, x.shape[-1]), normal(stacked, n, r)) for r in sizes]
        self.stored = [[f if transb else f.mT.contiguous() for f in pair] for pair in self.factors]
        rows = [[a.data_ptr(), b.data_ptr(), 1][:table_width] for a, b in self.stored]
        self.pointers = torch.tensor(rows, dtype=torch.int64).view(-1, table_width)

    def expected(self, x, counts, index=0, convert=torch.Tensor.double):
        requests = zip(x.flatten(0, -2).split(counts), self.factors, strict=True)
        parts = [convert(r) @ convert(a[index]).T @ convert(b[index]).T for r, (a, b) in requests]
        return torch.cat(parts).view(*x.shape[:-1], self.n)

    def check(self, out, x, counts, index=0):
        magnitude = self.expected(x, counts, index, lambda t: t.double().abs())
        assert_rounded_once(out, self.expected(x, counts, index), magnitude)


def run(x, modules, types, lengths, **changes):
    arguments = {
        "input": x,
        "in_hidden_size": x.shape[-1],
        "out_hidden_sizes": [module.n for module in modules],
        "host_request_types": host(types),
        "transa": False,
        "transb": modules[0].transb,
        "host_context_lengths": None if lengths is None else host(lengths),
        "max_low_rank": max([8, *(rank for module in modules for rank in module.ranks.tolist())]),
        "lora_ranks": [module.ranks for module in modules],
        "lora_weights_pointers": [module.pointers for module in modules],
        "weight_index": 0,
    }
    return lora_plugin(*{**arguments, **changes}.values())


@pytest.mark.parametrize(
    "ranks", [[1], [2], [4], [2, 4], [8], [16], [8, 16], [1, 2, 4], [1, 2, 4, 8, 16]], ids=str
)
def test_upstream_cases(device, ranks):
    x = torch.randn(32 * len(ranks), 4096).to(device, torch.float16) * 0.1
    module, lengths = Module(x, 4096, ranks), [32] * len(ranks)
    out = run(x, [module], [CONTEXT] * len(ranks), lengths)
    reference = module.expected(x, lengths, convert=torch.Tensor.half)
    torch.testing.assert_close(reference, out, atol=1e-2, rtol=1e-7)
    module.check(out, x, lengths)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("transb", [True, False])
@pytest.mark.parametrize("prompt", [5, 300])
@pytest.mark.parametrize("k", [67, 128])
def test_ragged_requests_modules_and_stacks(device, dtype, transb, prompt, k):
    types = [CONTEXT, GENERATION, CONTEXT, CONTEXT, GENERATION, CONTEXT]
    counts = [prompt, 1, 0, 17, 1, 3]
    x = torch.randn(sum(counts), k).to(device, dtype)
    modules = [
        Module(x, 129, [16, 3, 4, 0, 1, 72], transb, stacked=3, table_width=3),
        Module(x, 40, [0, 8, 0, 5, -1, 0], transb, stacked=3),
        Module(x, 8, [0] * 6, transb, stacked=3),
    ]
    outs = run(x, modules, types, [prompt, 999, 0, 17, 40, 3], weight_index=2)
    assert type(outs) is list
    for module, out in zip(modules, outs, strict=True):
        module.check(out, x, counts, index=2)


@pytest.mark.parametrize(("kind", "length"), [(CONTEXT, 7), (GENERATION, 1)])
def test_padded_input(device, kind, length):
    x = torch.randn(3, length, 64).to(device, torch.float16)
    module = Module(x, 48, [4, 0, 8])
    module.check(run(x, [module], [kind] * 3, None), x, [length] * 3)


def test_hundreds_of_requests_that_partly_share_adapters(device):
    x = torch.randn(700, 64).to(device, torch.bfloat16)
    module = Module(x, 48, [8] * 700)
    owners = [request - request % 2 * (request % 3 == 0) for request in range(700)]
    module.pointers = module.pointers[owners]
    module.factors = [module.factors[owner] for owner in owners]
    module.check(run(x, [module], [GENERATION] * 700, [9] * 700), x, [1] * 700)


def test_the_input_is_cast_to_the_working_type_and_back(device):
    x = torch.randn(6, 64).to(device, torch.float16)
    module = Module(x, 48, [4])
    tables = host([CONTEXT]), False, True, host([6]), 8, [module.ranks], [module.pointers]
    out = lora_plugin(x.float(), 64, [48], *tables, dtype=torch.float16)
    assert out.dtype == torch.float32
    module.check(out, x, [6])


def test_no_rows_need_no_matching_requests(device):
    x = torch.empty(0, 64, device=device)
    assert run(x, [Module(x, 48, [4])], [CONTEXT], [6]).shape == (0, 48)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"host_context_lengths": host([5, 2])}, "the requests own 7 tokens, expected the 6"),
        ({"host_context_lengths": host([7, -1])}, "context_lengths is -1 for request 1"),
        ({"host_context_lengths": None}, "lora_plugin: got no host_context_lengths"),
        ({"host_request_types": host([0, 2])}, "request_types is 2 for request 1"),
        ({"max_low_rank": 4}, "ranks is 8 for request 1, expected at most 4"),
        ({"lora_ranks": [host([4, 8]).long()]}, "lora_plugin: lora_ranks is int64, expected int32"),
        ({"lora_ranks": []}, "lora_ranks is 0 long"),
        ({"lora_weights_pointers": [torch.zeros(2, 2).long()]}, "for A of request 0"),
        ({"lora_weights_pointers": [torch.zeros(2, 4).long()]}, r"pointers has shape \[2, 4\]"),
        ({"weight_index": -1}, "weight_index is -1"),
        ({"in_hidden_size": 32}, r"input has shape \[6, 64\]"),
        ({"transa": True}, "transa is True"),
    ],
)
def test_bad_arguments_are_named(device, changes, message):
    x = torch.randn(6, 64).to(device, torch.float16)
    with pytest.raises(ValueError, match=message):
        run(x, [Module(x, 48, [4, 8])], [CONTEXT] * 2, [4, 2], **changes)


@pytest.mark.parametrize("argument", ["max_low_rank", "weight_index"])
def test_a_number_that_is_no_integer_is_named(argument):
    x = torch.randn(6, 64)
    with pytest.raises(TypeError, match=f"lora_plugin: {argument} is None, expected an integer"):
        run(x, [Module(x, 48, [4])], [CONTEXT], [6], **{argument: None})
