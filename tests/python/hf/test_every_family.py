"""Each family in docs/models.md: two adapters that PEFT has trained, and the base, in a batch."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from expert_models import round_experts, routed_experts
from family_models import as_batch
from family_table import TABLE, markdown
from peft import LoraConfig, get_peft_model
from stored_checkpoints import quantised_layers
from tiny_models import assert_logits_close, without_peft_advice
from transformers.pytorch_utils import Conv1D

import linfuse

NAMES = ["a", "__base__", "b"]
FAMILIES = {f"{f.model_type}-{f.task}": f for families in TABLE.values() for f in families}


def train(base, family, rows):
    def config(rank):
        task = "SEQ_CLS" if family.task == "ForSequenceClassification" else None
        options = {
            "target_modules": "all-linear",
            "target_parameters": list(family.parameters) or None,
            "exclude_modules": list(family.excluded) or None,
        }
        return LoraConfig(task_type=task, r=rank, lora_alpha=8, **options)

    peft = get_peft_model(base, config(4), "a")
    peft.add_adapter("b", config(3))
    for name in "ab":
        peft.set_adapter(name)
        optimizer = torch.optim.Adam([p for p in peft.parameters() if p.requires_grad], lr=0.03)
        output = peft.eval()(**as_batch(rows))[0]
        (output * torch.randn_like(output)).sum().backward()
        optimizer.step()
    return peft


@torch.no_grad()
def each_alone(peft, names, rows):
    results = []
    for name, row in zip(names, rows, strict=True):
        if name != "__base__":
            peft.set_adapter(name)
        with peft.disable_adapter() if name == "__base__" else nullcontext():
            results.append(peft(**row)[0])
    return torch.cat(results)


@pytest.mark.filterwarnings("error:.*(the config selects|was trained on)")
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_mixed_batch_dense_and_in_int8(family, tmp_path, device):
    base = family.model()
    base.save_pretrained(tmp_path / "base")
    originals, rows = dict(base.named_modules()), family.rows(base, len(NAMES))
    with without_peft_advice():
        peft = train(base, family, rows)
        peft.save_pretrained(tmp_path, save_embedding_layers=False)
    adapters = {name: tmp_path / name for name in "ab"}

    for weights in None, "int8":
        model = linfuse.load_model(tmp_path / "base", weights, adapters, device=device)
        assert isinstance(model, type(base))
        rounded = [name for layer in quantised_layers(model) for name in layer.sources]
        assert bool(rounded) == bool(weights)
        for module in map(originals.get, rounded):
            matrix = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
            matrix.copy_(linfuse.pack(matrix.contiguous(), "int8").dequantize())
        experts = routed_experts(model)
        assert experts or not family.parameters
        for name, module in experts.items() if weights else ():
            round_experts(originals[name], module, "int8")
        expected = each_alone(peft, NAMES, rows)
        with torch.backends.cudnn.flags(enabled=False):  # whose convolutions are in TF32
            actual = model(**as_batch(rows, device), adapter_names=NAMES)[0]
        assert_logits_close(actual.cpu(), expected)

    wrong = each_alone(peft, [*NAMES[1:], NAMES[0]], rows)
    assert ((wrong - expected).flatten(1).abs().amax(1) > 2e-3 * expected.abs().max()).all()


def test_the_docs_list_these_families():
    assert markdown() in (Path(__file__).parents[3] / "docs/models.md").read_text()
