"""LoRA on experts and routers, in each form in which it is stored."""

import json
import re

import pytest
import torch
from family_models import tiny_model
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny_models import (
    assert_logits_close,
    base_model,
    peft_alone,
    random_tokens,
    save_adapter,
    without_peft_advice,
)

import linfuse

E, H, WIDTH = 4, 32, 24
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
SHAPES = {"gate": (WIDTH, H), "up": (WIDTH, H), "down": (H, WIDTH)}
NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}
NAMED = {role: f"{role}_proj" for role in SHAPES}
FIRST = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    sizes = {"qwen3_moe": "moe_intermediate_size"}
    for family in "qwen3_moe", "mixtral", "gpt_oss":
        fields = {sizes.get(family, "intermediate_size"): WIDTH}
        tiny_model(family, **fields).save_pretrained(root / family)
    return root


def write(folder, factors, **fields):
    """`factors` has A and B by module."""
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 6, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config | fields))
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": factor.contiguous()
        for module, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def random_pair(role, rank=3, a_experts=(), b_experts=()):
    n, k = SHAPES[role]
    return torch.randn(*a_experts, rank, k) / 5, torch.randn(*b_experts, n, rank) / 5


def add_delta(model, layer, role, expert, delta):
    experts = model.model.layers[layer].mlp.experts
    matrices = (experts.down_proj if role == "down" else experts.gate_up_proj).data
    matrices = matrices.mT if experts.is_transposed else matrices
    if role != "down":
        half = int(role == "up")
        matrices = matrices.chunk(2, 1)[half] if experts.is_concatenated else matrices[:, half::2]
    matrices[expert] += delta


def assert_mixed_batch(base, adapter, judge, device="cpu"):
    model, tokens = linfuse.load_model(base, None, {"a": adapter}, device=device), random_tokens(3)
    plain, adapted = base_model(base)(tokens).logits, judge(tokens).logits
    assert (plain - adapted).abs().max() > 1e-2 * plain.abs().max()
    actual = model(tokens.to(device), adapter_names=["a", "__base__", "a"]).logits
    assert_logits_close(actual.cpu(), torch.stack([adapted[0], plain[1], adapted[2]]))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3_moe", {"target_parameters": BOTH[:1]}),
        ("qwen3_moe", {"target_parameters": BOTH[1:], "use_rslora": True}),
        ("qwen3_moe", {"target_parameters": ["1.mlp.experts.gate_up_proj", BOTH[1]]}),
        ("qwen3_moe", {"target_modules": ["gate"]}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3"]}),
        ("gpt_oss", {"target_parameters": [*BOTH[::-1], "router.weight"]}),
        ("gpt_oss", {"target_parameters": BOTH, "rank_pattern": {"down_proj": 2}}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error:.*the config selects")
def test_pefts_own_form(bases, tmp_path, family, fields, device):
    base = bases / family
    save_adapter(base, tmp_path, **{"r": 3, "lora_alpha": 9, "target_modules": []} | fields)
    assert_mixed_batch(base, tmp_path, peft_alone(base_model(base), tmp_path), device)


def with_exchanged_sides(base, folder, targets):
    """As PEFT wraps a parameter that it takes to have its inputs first."""
    model = base_model(base)
    modules = [layer.mlp.experts for layer in model.model.layers]
    for module in modules:
        module.is_transposed = True
    config = LoraConfig(r=3, target_modules=[], target_parameters=targets, init_lora_weights=False)
    with without_peft_advice():
        peft = get_peft_model(model, config).eval()
        peft.save_pretrained(folder)
    for module in modules:
        module.is_transposed = False
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"peft_version": "0.17.1"}))
    return peft


def test_exchanged_sides_are_told_by_their_shapes_or_refused(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(base := tmp_path / "base")  # Its gate_up is square.
    assert_mixed_batch(base, tmp_path / "a", with_exchanged_sides(base, tmp_path / "a", BOTH))
    with_exchanged_sides(base, tmp_path / "b", BOTH[:1])
    with pytest.raises(ValueError, match="gate_up_proj is square"):
        linfuse.load_model(base, adapters={"b": tmp_path / "b"})
    save_adapter(base, tmp_path / "c", target_modules=[], target_parameters=BOTH[:1])
    assert_mixed_batch(base, tmp_path / "c", peft_alone(base_model(base), tmp_path / "c"))


@pytest.mark.parametrize(
    ("family", "block", "names"),
    [("qwen3_moe", "mlp", NAMED), ("mixtral", "block_sparse_moe", NUMBERED)],
)
def test_a_module_for_each_expert(bases, tmp_path, family, block, names, device):
    factors = {}
    for path in (f"model.layers.{layer}.{block}" for layer in range(2)):
        factors[f"{path}.gate"] = torch.randn(3, H) / 5, torch.randn(E, 3) / 5
        for role, name in names.items():
            factors |= {f"{path}.experts.{e}.{name}": random_pair(role) for e in range(E)}
    write(tmp_path, factors, target_modules=["gate", *names.values()])
    judge = peft_alone(base_model(bases / family), tmp_path)
    assert_mixed_batch(bases / family, tmp_path, judge, device)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_may_differ_in_rank_and_scale_or_have_no_factors(bases, tmp_path, family, device):
    judge, factors = base_model(bases / family), {}
    for role, expert, rank, scale in [("up", 0, 3, 2), ("up", 2, 5, 1.2), ("gate", 1, 3, 5)]:
        a, b = factors[f"{FIRST}.{expert}.{role}_proj"] = random_pair(role, rank)
        add_delta(judge, 0, role, expert, scale * b @ a)
    patterns = {"rank_pattern": {"2.up_proj": 5}, "alpha_pattern": {"gate_proj": 15}}
    write(tmp_path, factors, target_modules=["gate_proj", "up_proj"], **patterns)
    with pytest.warns(match=r"experts\.0\.gate_proj.*stay unadapted"):
        assert_mixed_batch(bases / family, tmp_path, judge, device)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("outer", [1, E])
def test_stacked_factors_that_experts_may_share(bases, tmp_path, family, outer, device):
    judge, factors = base_model(bases / family), {}
    for layer in range(2):
        for role, name in NUMBERED.items():
            counts = ((E,), (outer,)) if role == "down" else ((outer,), (E,))
            a, b = random_pair(role, 3, *counts)
            factors[f"model.layers.{layer}.mlp.experts.{name}"] = a, b
            add_delta(judge, layer, role, slice(None), 2 * b @ a)
    write(tmp_path, factors, target_modules=list(NUMBERED.values()))
    assert_mixed_batch(bases / family, tmp_path, judge, device)


@pytest.fixture(scope="module")
def model(bases):
    return linfuse.load_model(bases / "qwen3_moe", max_rank=4)


STACKED = random_pair("up", 3, (E,), (E,))
FLAT = torch.ones(3 * E, WIDTH), torch.ones(H, 3 * E)
DOWN = {"target_parameters": BOTH[1:]}


@pytest.mark.parametrize(
    ("factors", "fields", "message"),
    [
        ({".4.up_proj": random_pair("up")}, {}, "has 4 experts, but its adapter has number 4"),
        (
            {".0.up_proj": random_pair("down")},
            {},
            "maps 32 features to 24, but its adapter maps 24",
        ),
        ({".0.up_proj": random_pair("up", 5)}, {"r": 5}, "above load_model's max_rank=4"),
        ({".0.up_proj": random_pair("up")}, {"use_dora": True}, "use_dora is not supported on exp"),
        ({".0.up_proj": random_pair("up"), ".w3": STACKED}, {}, "stored twice"),
        ({".0.dense": random_pair("up")}, {}, f"not supported in the form of {FIRST}.0.dense"),
        ({".w3": random_pair("up", 3, (2,), (E,))}, {}, "has 4 experts, but its adapter has 2"),
        ({".w3": STACKED}, {"r": 2}, "give each expert rank 2"),
        ({".w3": (STACKED[0] * torch.nan, STACKED[1])}, {}, "non-finite"),
        ({"": FLAT}, {}, "target_parameters names 0 of the parameters"),
        ({".base_layer": FLAT}, DOWN, "target_parameters names 1 of the parameters"),
        ({"": FLAT}, DOWN | {"r": 4}, "has 4 experts, but its adapter has 3"),
        ({"": FLAT}, {"target_parameters": ["up_proj"]}, f"{FIRST} has no up_proj"),
    ],
)
def test_what_does_not_fit_is_refused(model, tmp_path, factors, fields, message):
    write(tmp_path, {FIRST + name: pair for name, pair in factors.items()}, **fields)
    with pytest.raises(ValueError, match=re.escape(message)):
        model.load_adapter("a", tmp_path)
    assert not model.peft_config


def test_a_saved_router_is_refused(bases, model, tmp_path):
    save_adapter(
        bases / "qwen3_moe", tmp_path, r=3, target_modules=["q_proj"], modules_to_save=["gate"]
    )
    with pytest.raises(ValueError, match=r"its own model\.layers\.0\.mlp\.gate\.weight"):
        model.load_adapter("a", tmp_path)


def test_a_replaced_module_of_experts_is_noticed(bases, tmp_path):
    save_adapter(bases / "mixtral", tmp_path, target_modules=["w2"])
    model = linfuse.load_model(bases / "mixtral", adapters={"a": tmp_path})
    model.model.layers[0].mlp.experts = base_model(bases / "mixtral").model.layers[0].mlp.experts
    with pytest.raises(ValueError, match=r"experts\.down_proj, which the model no longer has"):
        model(random_tokens(), adapter_names="a")


def test_inspect(bases, command, tmp_path):
    save_adapter(bases / "qwen3_moe", tmp_path, r=3, target_modules="all-linear")
    status, output, _ = command("inspect", tmp_path, "--model", bases / "qwen3_moe")
    assert status == 0
    assert re.search(r"LoRA on 4 experts +\S+experts.gate_up_proj +32 +48 +6 +\S+ +2", output)
    values = sum(t.numel() for t in load_file(tmp_path / "adapter_model.safetensors").values())
    assert f"{values:,} parameters" in output
    assert "max_rank of 6" in output
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "other")
    status, output, _ = command("inspect", tmp_path, "--model", tmp_path / "other")
    assert (status, "but its adapter maps" in output) == (1, True)
