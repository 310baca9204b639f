"""Each kind of adapter against PEFT, beside a base row and other adapters."""

import shutil

import pytest
import torch
from adapter_kinds import BASE, KINDS, Kinds
from safetensors.torch import load_file, save_file
from tiny_models import (
    Checkpoint,
    assert_logits_close,
    base_model,
    peft_alone,
    random_tokens,
    save_adapter,
    save_model,
)
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

import linfuse
from linfuse._serving import dora

EVERY_ROW = [*KINDS[:5], BASE, *KINDS[5:]]


@pytest.fixture(scope="module", params=["llama", "qwen2", "gemma", "gpt2"])
def kinds(request, tiny, tmp_path_factory):
    return Kinds(tiny[request.param], request.param, tmp_path_factory.mktemp("kinds"))


@pytest.fixture(scope="module")
def llama_kinds(llama, tmp_path_factory):
    return Kinds(llama, "llama", tmp_path_factory.mktemp("kinds"))


def assert_matches_peft(model, kinds, names):
    tokens = random_tokens(len(names))
    logits = model(tokens.to(model.device), adapter_names=names).logits
    assert_logits_close(logits.cpu(), kinds.expected(names, lambda peft: peft(tokens).logits))


@pytest.mark.filterwarnings("error:.*the config selects")
@pytest.mark.parametrize("kind", KINDS)
def test_beside_a_base_row_and_another_adapter(kinds, kind, device):
    names = [kind, BASE, "rslora" if kind == "plain" else "plain", kind]
    assert_matches_peft(kinds.load(*names, device=device), kinds, names)
    adapted, base = (kinds.peft(name)(random_tokens()).logits for name in (kind, BASE))
    assert (adapted - base).abs().max() > 0.01 * base.abs().max()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
    ],
    ids=["greedy", "sampling", "beams"],
)
def test_all_kinds_generate_in_one_left_padded_batch(kinds, options):
    tokens = random_tokens(len(EVERY_ROW))
    for row in range(len(tokens)):
        tokens[row, : row % 4] = 0
    batch = {"input_ids": tokens, "attention_mask": (tokens != 0).long(), **options}

    def generate(model, **names):
        torch.manual_seed(3)  # a row's draws depend on its place alone
        return model.generate(**batch, **names, min_new_tokens=4, max_new_tokens=4)

    actual = generate(kinds.load(*KINDS), adapter_names=EVERY_ROW)
    assert torch.equal(actual, kinds.expected(EVERY_ROW, generate))


@pytest.mark.parametrize(
    "scheme",
    [
        {"format": "int8"},
        {"format": "int4", "group_size": 32, "zero_point": True},
        {"format": "fp8"},
    ],
    ids=lambda scheme: scheme["format"],
)
def test_on_a_quantised_base(kinds, scheme, device):
    names = ["dora", BASE, "lora_bias", "dora_ends", "saved_ends", "partial_dora"]
    tokens, expected = random_tokens(len(names)), []
    for row, name in enumerate(names):
        base = base_model(kinds.checkpoint.folder).requires_grad_(False)
        for module in base.base_model.modules():
            if isinstance(module, torch.nn.Linear | Conv1D):
                matrix = module.weight.T if isinstance(module, Conv1D) else module.weight
                matrix.copy_(linfuse.pack(matrix.contiguous(), **scheme).dequantize())
        peft = peft_alone(base, None if name == BASE else kinds.folder(name))
        expected.append(peft(tokens[row : row + 1]).logits)
    options = {"weights" if name == "format" else name: value for name, value in scheme.items()}
    logits = kinds.load(*names, **options, device=device)(
        tokens.to(device), adapter_names=names
    ).logits
    assert_logits_close(logits.cpu(), torch.cat(expected))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_accurate_as_peft(kinds, dtype, device):
    names, tokens = ["dora", "dora_ends", "lora_bias", "saved_ends"], random_tokens()
    exact = kinds.expected(names, lambda peft: peft(tokens).logits)
    ours = kinds.load(*names, dtype=dtype, device=device)(
        tokens.to(device), adapter_names=names
    ).logits.cpu()
    assert ours.dtype == dtype
    for row, name in enumerate(names):
        peft = peft_alone(base_model(kinds.checkpoint.folder).to(dtype), kinds.folder(name))
        theirs = peft(tokens).logits[row]
        assert (ours[row] - exact[row]).abs().max() <= 2 * (theirs - exact[row]).abs().max()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tensors_stored_in_half_precision(llama_kinds, tmp_path, dtype):
    folder = shutil.copytree(llama_kinds.folder("dora"), tmp_path / "adapter")
    file = folder / "adapter_model.safetensors"
    save_file({key: tensor.to(dtype) for key, tensor in load_file(file).items()}, file)
    model, tokens = llama_kinds.checkpoint.load(adapters={"a": folder}), random_tokens(1)
    expected = peft_alone(base_model(llama_kinds.checkpoint.folder), folder)(tokens).logits
    assert_logits_close(model(tokens, adapter_names=["a"]).logits, expected)


@pytest.mark.parametrize("kind", ["dora_ends", "lora_bias", "saved_ends"])
def test_a_raw_state_dict(llama_kinds, tmp_path, kind):
    shutil.copy(llama_kinds.folder(kind) / "adapter_config.json", tmp_path)
    marks = "lora_", "modules_to_save", "original_module"
    state = llama_kinds.peft(kind).state_dict()
    kept = {key: tensor for key, tensor in state.items() if any(mark in key for mark in marks)}
    assert any(".default" in key for key in kept)
    torch.save(kept, tmp_path / "adapter_model.bin")
    assert_matches_peft(llama_kinds.checkpoint.load(adapters={kind: tmp_path}), llama_kinds, [kind])


def test_the_magnitudes_of_doras_authors(llama_kinds, tmp_path):
    folder = shutil.copytree(llama_kinds.folder("dora"), tmp_path / "adapter")
    tensors = {
        key.replace("lora_magnitude_vector", "weight_m_wdecomp.weight"): tensor.view(
            len(tensor), -1
        ).clone()
        for key, tensor in load_file(folder / "adapter_model.safetensors").items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    assert_matches_peft(
        llama_kinds.checkpoint.load(adapters={"dora": folder}), llama_kinds, ["dora"]
    )


def test_the_base_cannot_change_under_dora(llama_kinds):
    model = llama_kinds.load("dora", "plain")
    state = {key: 2 * tensor for key, tensor in model.state_dict().items()}
    with pytest.raises(RuntimeError, match="the DoRA norms of 'dora' were computed"):
        model.load_state_dict(state)
    assert_matches_peft(model, llama_kinds, ["dora", BASE])
    model.unload_adapter("dora")
    model.load_state_dict(state)
    assert torch.equal(model.lm_head.weight, state["lm_head.weight"])


def test_an_embedding_adapter_fits_an_export_in_another_type(llama, tmp_path):
    base = base_model(llama.folder).bfloat16().requires_grad_(False)
    base.model.embed_tokens.weight[5, 0] = 3.3e-7  # fp16 rounds it
    base.save_pretrained(tmp_path / "bf16")
    base.half().save_pretrained(tmp_path / "fp16")
    adapter = save_adapter(tmp_path / "bf16", tmp_path / "a", target_modules=["embed_tokens"])
    model, tokens = Checkpoint(tmp_path / "fp16", {"a": adapter}).load(), random_tokens(1)
    expected = peft_alone(base_model(tmp_path / "fp16").float(), adapter)(tokens).logits
    assert_logits_close(model(tokens, adapter_names=["a"]).logits, expected)


def test_work_done_in_pieces(llama_kinds, monkeypatch):
    monkeypatch.setattr(dora, "_ELEMENTS_AT_ONCE", 500)
    names = ["dora_ends", "embedding", "dora"]
    assert_matches_peft(llama_kinds.load(*names), llama_kinds, names)


def test_a_head_with_a_bias(tmp_path):
    base = save_model(tmp_path / "base", "phi", intermediate_size=70)
    phi, names = Kinds(Checkpoint(base, {}), "llama", tmp_path), ["saved_head", BASE, "dora_ends"]
    assert_matches_peft(phi.load(*names), phi, names)


def test_every_kind_follows_every_other_in_one_slot(llama_kinds, device):
    names = ["dora_ends", "saved_ends", "lora_bias", "saved_head", "plain"]
    model = llama_kinds.load(*names, slots=1, device=device)
    for first in names:
        for second in names:
            assert_matches_peft(model, llama_kinds, [first, BASE])
            assert_matches_peft(model, llama_kinds, [BASE, second])


def test_routing_reads_nothing_on_the_host(llama_kinds):
    class HostReads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            reading = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            # Indexing has a shape that depends on values only with a mask.
            by_position = op is torch.ops.aten.index.Tensor and args[1][0].dtype != torch.bool
            if reading.intersection(op.tags) and not by_position:
                reads.append(op)
            return op(*args, **(kwargs or {}))

    model, tokens, seen = llama_kinds.load(*KINDS), random_tokens(len(EVERY_ROW)), []
    for names in None, EVERY_ROW:
        reads = []
        with HostReads():
            model(tokens, adapter_names=names)
        seen.append(reads)
    assert seen[0] == seen[1]
