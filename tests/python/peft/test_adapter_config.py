"""The reader of adapter_config.json."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from linfuse._files.patterns import PatternBudget
from linfuse._peft.config import parse_adapter_config
from linfuse._peft.fields import KNOWN_FIELDS

PLAIN = {"peft_type": "LORA", "r": 16, "lora_alpha": 32}
MODULE = "model.layers.0.self_attn.q_proj"

PUBLIC_CONFIGS = Path(__file__).resolve().parents[4] / "shared/reference/adapter_configs"
PUBLIC_SCALES = {
    1: 2,
    2: 2,
    4: 4,
    5: 0.25,
    6: 1,
    7: 32 / 13,
    8: 32,
    9: 2,
    10: 1,
    11: 2,
    12: 2,
    16: 2,
    17: 2,
    26: 2,
}
PUBLIC_REFUSALS = {
    18: "kasa_config",
    20: "ADALORA",
    21: "IA3",
    23: "MLX",
    24: "MLX",
    25: "no lora_alpha",
}
needs_public_configs = pytest.mark.skipif(
    not PUBLIC_CONFIGS.is_dir(), reason="needs the collection of public adapter configs"
)


def read(content):
    text = content if isinstance(content, bytes) else json.dumps(content).encode()
    return parse_adapter_config(text, PatternBudget())


def read_public(number):
    return read((PUBLIC_CONFIGS / f"{number:02}.json").read_bytes())


@pytest.mark.parametrize(
    ("fields", "scale"),
    [
        ({}, 2),
        ({"use_rslora": True}, 8),
        ({"lora_alpha": 9, "rank_pattern": {"q_proj": 4}}, 2.25),
        ({"rank_pattern": {"proj": 4, "^q_proj": 4}}, 2),
        ({"rank_pattern": {"k_proj|q_proj": 4}}, 8),
        ({"alpha_pattern": {"q_proj": 16, MODULE: 64}}, 1),
        ({"alpha_pattern": {MODULE: 64, "q_proj": 16}}, 4),
        ({"rank_pattern": None, "use_rslora": None, "modules_to_save": []}, 2),
    ],
)
def test_scale(fields, scale):
    assert read({**PLAIN, **fields}).scale(MODULE) == scale


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "LOHA"),
        ("use_dora", "yes"),
        ("lora_bias", 1),
        *(("modules_to_save", x) for x in ("lm_head", [""], [1])),
        ("layer_replication", [[0, 2], [1, 2]]),
        *(("trainable_token_indices", x) for x in ([-1], [0.5], {"wte": 3}, 7)),
        ("target_parameters", ["mixer.A_log"]),
        ("alora_invocation_tokens", [5]),
        ("arrow_config", {"top_k": 2}),
        ("kasa_config", {}),
        *(("use_bdlora", x) for x in (True, {"nblocks": 0}, {"target_modules_bd_a": "q_proj"})),
        ("nvfp4_merge_aware", {"scale_mode": "fresh"}),
        ("swift_type", "LONGLORA"),
        ("adapter_type", "dora"),
        *(("enable_lora", x) for x in ([False], [1, 0, 1], [True] * 9)),
        *(("init_lora_weights", x) for x in ("pissa", "pissa_niter_4", "olora", "loftq", "astra")),
        *(("r", x) for x in (0, -1, 2.5, "8", True, None, 1025, 10**400)),
        *(("lora_alpha", x) for x in ("16", None, float("nan"), 1e300)),
        ("use_rslora", "false"),
        ("rank_pattern", ["q_proj"]),
        ("rank_pattern", {"q_proj": 0}),
        ("alpha_pattern", {"q_(proj": 4}),
        ("alpha_pattern", {"q{99999999999999999999}": 4}),
        pytest.param("target_modules", "(" * 2000 + ")" * 2000, id="deep-pattern"),
        ("target_modules", [1]),
        ("layers_to_transform", "0"),
    ],
)
def test_a_refusal_names_the_field(field, value):
    with pytest.raises(ValueError, match=rf"^{field}\b"):
        read({**PLAIN, field: value})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA.*path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "loftq"}, "altered base weights.*merge_and_unload"),
        ({"peft_type": "IA3"}, "IA3.*merge_and_unload"),
        ({"lora_parameters": {"rank": 8}}, "MLX.*mlx_lm.fuse"),
        ({"target_parameters": ["mixer.A_log"]}, "experts.*merge_and_unload"),
        ({"use_dora": True, "lora_bias": True}, "use_dora and lora_bias are both set"),
    ],
)
def test_a_refusal_names_the_feature_and_the_remedy(fields, message):
    with pytest.raises(ValueError, match=message):
        read({**PLAIN, **fields})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"r": 8,', "not valid JSON"),
        (b"[]", "expected a JSON object"),
        (b"{}", "no peft_type"),
        (b'{"peft_type": "LORA", "r": 8, "alpha": 16}', "no lora_alpha"),
        (b'{"lora_parameters": {"rank": 8}}', "MLX"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_other_files(content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding):
    text = json.dumps(PLAIN, indent=2).replace("\n", "\r\n")
    assert read(text.encode(encoding)).scale(MODULE) == 2


@pytest.mark.parametrize(
    ("field", "value"),
    [("use_future", True), ("lora_scale", 0.5), ("lora_scale", 0), ("future_config", {})],
    ids=str,
)
def test_an_unknown_field_that_is_set_is_refused(field, value):
    with pytest.raises(ValueError, match=f"unknown fields are set.*: '{field}'; remove"):
        read({**PLAIN, field: value, "unset_future": None})


@pytest.mark.parametrize(
    "fields",
    [
        {"future_config": None, "use_future": False, "future_modules": [], "future_pattern": {}},
        {"lora_dtype": "bf16", "lorap_lr_ratio": 16.0, "lorap_emb_lr": 1e-6, "swift_type": "LORA"},
        {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True},
        {"description": "SQL", "adapter_type": "lora", "dropout": 0, "use_qalora": 0},
        {"enable_lora": None, "merge_weights": True},
    ],
    ids=["later-peft", "ms-swift", "unsloth", "notes", "early-peft"],
)
def test_fields_that_change_nothing(fields):
    assert read({**PLAIN, **fields}).scale(MODULE) == 2


NAMES = [
    MODULE,
    "model.layers.1.self_attn.q_proj",
    "model.layers.10.self_attn.q_proj",
    "model.layers.1.mlp.up_proj",
    "model.visual.blocks.1.attn.q_proj",
    "q_proj",
]
KEYS = [
    *("q_proj", "proj", "q.proj", r"q\.proj", "^q_proj", "q_proj$", ".q_proj", "", "^"),
    *(MODULE, f"^{MODULE}", re.escape(MODULE), "1.self_attn.q_proj", "layers....self_attn.q_proj"),
    *(r"layers\.1\..*", r"(?!.*mlp).*", "up_proj)|(model", "mlp.[01].q_proj"),
]


@pytest.mark.parametrize("first", KEYS)
def test_the_key_that_wins_is_pefts(first):
    for second in KEYS:
        alphas = {first: 48, second: 64}
        config = read({**PLAIN, "alpha_pattern": alphas})
        for name in NAMES:
            assert config.scale(name) == alphas.get(get_pattern_key(alphas, name), 32) / 16


@pytest.mark.parametrize(
    "fields",
    [
        {"layers_to_transform": 1},
        {"layers_to_transform": [0, 10]},
        {"layers_to_transform": [1], "layers_pattern": "blocks"},
        {"layers_to_transform": [1], "layers_pattern": ["mlp", "(?:layers|h)"]},
        {"layers_to_transform": [1], "target_modules": [MODULE, "up_proj"]},
        {"exclude_modules": ["attn.q_proj", MODULE]},
        {"target_modules": r"model\.(?!visual).*_proj", "exclude_modules": ".*mlp.*"},
    ],
    ids=str,
)
def test_the_selected_modules_are_pefts(fields):
    fields = {**PLAIN, "target_modules": ["q_proj"], **fields}
    ours, theirs = read(fields), LoraConfig(**fields)
    for name in NAMES:
        selected = bool(check_target_module_exists(theirs, name))
        assert (ours.field_that_omits(name) is None) == selected, name


def test_the_first_number_in_a_name_is_its_layer():
    config = read({**PLAIN, "layers_to_transform": 1})
    assert config.field_that_omits("model.layers.1.mlp.0.fc") is None
    assert config.field_that_omits("model.layers.0.mlp.1.fc") == "layers_to_transform"


def test_a_key_for_each_module_of_a_large_model_needs_no_regular_expression(monkeypatch):
    monkeypatch.delattr("regex.compile")
    ranks = {f"model.layers.{n // 7}.mlp.{'abcdefg'[n % 7]}_proj": n + 1 for n in range(882)}
    config = read({**PLAIN, "rank_pattern": ranks})
    assert {name: config.rank.of(name) for name in ranks} == ranks


def test_no_field_of_the_installed_peft_is_unknown():
    assert {field.name for field in dataclasses.fields(LoraConfig)} <= KNOWN_FIELDS


@needs_public_configs
@pytest.mark.parametrize(("number", "scale"), PUBLIC_SCALES.items())
def test_public_configs_that_load(number, scale):
    assert read_public(number).scale(MODULE) == scale


@needs_public_configs
def test_every_public_config_is_covered():
    numbers = {int(path.stem) for path in PUBLIC_CONFIGS.glob("*.json")}
    assert numbers == PUBLIC_SCALES.keys() | PUBLIC_REFUSALS.keys()


@needs_public_configs
def test_a_public_config_with_patterns():
    fields = json.loads((PUBLIC_CONFIGS / "10.json").read_text())
    config = read_public(10)
    for module, rank in fields["rank_pattern"].items():
        assert config.scale(module) == fields["alpha_pattern"][module] / rank


@needs_public_configs
@pytest.mark.parametrize(("number", "reason"), PUBLIC_REFUSALS.items())
def test_public_configs_that_are_refused(number, reason):
    with pytest.raises(ValueError, match=re.escape(reason)):
        read_public(number)
