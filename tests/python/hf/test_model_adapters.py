"""Loading and unloading adapters: each is applied in full, or refused with nothing changed."""

import json
import os
import shutil

import pytest
import torch
from mock_hub import NAME, serving
from safetensors.torch import load_file, save_file
from tiny_models import MIXED, assert_logits_close, random_tokens, save_adapter, save_model

import linfuse

TENSORS = "adapter_model.safetensors"
PREFIX = "base_model.model."
LAST = "model.layers.1.mlp.down_proj"


@pytest.fixture
def folder(llama, tmp_path):
    """A copy of the adapter that covers every layer, for a test to edit."""
    return shutil.copytree(llama.adapters["wide"], tmp_path / "adapter")


def edit_tensors(folder, changes):
    tensors = {key: value.clone() for key, value in load_file(folder / TENSORS).items()}
    tensors.update({PREFIX + key: value for key, value in changes.items()})
    save_file({key: value for key, value in tensors.items() if value is not None}, folder / TENSORS)


def pool_bytes(model):
    return sum(m.adapters.nbytes for m in model.modules() if isinstance(m, linfuse.nn.Linear))


def assert_refused(model, folder, message, error=ValueError):
    tokens = random_tokens(device=model.device)
    logits, size = model(tokens, adapter_names=MIXED).logits, pool_bytes(model)
    with pytest.raises(error, match=f"adapter 'new': .*{message}"):
        model.load_adapter("new", folder)
    assert pool_bytes(model) == size
    assert torch.equal(model(tokens, adapter_names=MIXED).logits, logits)
    with pytest.raises(ValueError, match="'new' is not loaded"):
        model(tokens, adapter_names=["new"] * 4)


@pytest.mark.parametrize(
    "fields",
    [
        {"r": 16, "lora_alpha": 32, "use_rslora": True},
        {"r": 1, "lora_alpha": 2.5},
        {"rank_pattern": {"v_proj": 4, r"^model\.layers\.1\..*q_proj": 13}, "lora_alpha": 9},
        {"alpha_pattern": {"q_proj": 3, "layers.0.self_attn.q_proj": 40}, "use_rslora": True},
        {"layers_to_transform": [1]},
        {"target_modules": r".*\.0\..*_proj", "exclude_modules": ["k_proj"]},
        {"target_modules": ["lm_head", "o_proj"]},
        {"bias": "lora_only", "init_lora_weights": "gaussian", "lora_dropout": 0.5},
    ],
    ids=str,
)
def test_config_fields_are_honoured(llama, tmp_path, fields, device):
    adapters = {"a": save_adapter(llama.folder, tmp_path, **fields)}
    batch = {"input_ids": random_tokens(2, device=device), "adapter_names": ["a", "__base__"]}
    expected = llama.peft(device, adapters)(**batch).logits
    assert_logits_close(llama.load(adapters=adapters, device=device)(**batch).logits, expected)


def test_a_freed_slot_holds_nothing_of_its_last_adapter(llama, device):
    model = llama.load(adapters=None, slots=1, device=device)
    peft, tokens, empty = llama.peft(device), random_tokens(device=device), pool_bytes(model)
    for name in ("wide", "narrow", "wide"):
        model.load_adapter("only", llama.adapters[name])
        expected = peft(tokens, adapter_names=[name] * 4).logits
        assert_logits_close(model(tokens, adapter_names=["only"] * 4).logits, expected)
        model.unload_adapter("only")
        assert pool_bytes(model) == empty
    with pytest.raises(ValueError, match="'only' is not loaded"):
        model(tokens, adapter_names=["only"] * 4)
    with pytest.raises(ValueError, match="'only' is not loaded"):
        model.unload_adapter("only")


def assert_is_wide(llama, source):
    model = llama.load()
    model.load_adapter("new", source)
    new, wide = (model(random_tokens(1), adapter_names=[n]).logits for n in ("new", "wide"))
    assert torch.equal(new, wide)


@pytest.mark.parametrize(("old", "new"), [(PREFIX, ""), (".weight", ".default.weight")])
def test_other_spellings_of_the_keys(llama, folder, old, new):
    tensors = load_file(llama.adapters["wide"] / TENSORS)
    save_file({key.replace(old, new): value for key, value in tensors.items()}, folder / TENSORS)
    assert_is_wide(llama, folder)


def to_pickle(folder, change=lambda tensors: tensors):
    tensors = {
        key: value.T.clone(memory_format=torch.contiguous_format).T
        for key, value in load_file(folder / TENSORS).items()
    }
    (folder / TENSORS).unlink()
    torch.save(change(tensors), folder / "adapter_model.bin")


def test_a_bin_file(llama, folder):
    to_pickle(folder)
    assert_is_wide(llama, folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {**tensors, "step": 3}, "no plain tensor under 'step'"),
        (lambda tensors: {**tensors, "f": shutil.copy}, "holds more than tensors"),
        (lambda tensors: list(tensors.values()), "holds a list"),
        (lambda tensors: {"w": torch.ones(1).expand(10**12)}, "more than its file could hold"),
    ],
)
def test_a_bin_file_of_more_than_weights(llama, folder, change, message):
    to_pickle(folder, change)
    assert_refused(llama.load(), folder, message)


@pytest.mark.parametrize("pickled", [False, True])
def test_a_hub_name(llama, folder, tmp_path, monkeypatch, pickled):
    if pickled:
        to_pickle(folder)
    cached, commit = tmp_path / "cache" / "models--team--wide", "0" * 40
    shutil.copytree(folder, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    assert_is_wide(llama, "team/wide")
    assert_refused(llama.load(), "team/other", "could not be fetched", FileNotFoundError)
    (tmp_path / "team").mkdir()
    assert_refused(llama.load(), "team/wide", "is not a folder, expected", FileNotFoundError)


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("failure", [(401, "GatedRepo"), (503, "Unavailable")], ids=str)
def test_a_cached_adapter_loads_at_once(llama, folder, tmp_path, monkeypatch, failure, pickled):
    if pickled:
        to_pickle(folder)
    monkeypatch.chdir(tmp_path)
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(folder)
        assert_is_wide(llama, NAME)
        hub.failure = lambda path: failure
        assert_is_wide(llama, NAME)
    assert not hub.waits


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{LAST}.lora_B.weight": None}, "down_proj.lora_B.weight is missing"),
        ({f"{LAST}.lora_B.weight": torch.full((48, 8), torch.nan)}, "lora_B.weight has non-finite"),
        ({f"{LAST}.lora_B.weight": torch.ones(48, 8, dtype=torch.int8)}, "floating-point matrix"),
        ({f"{LAST}.lora_B.weight": torch.ones(48, 7)}, "rank 8"),
        ({f"{LAST}.lora_B.weight": torch.ones(47, 8)}, "maps 70 features to 48.*70 to 47"),
        ({f"{LAST}.lora_A.weight": torch.ones(8, 71)}, "maps 70 features to 48.*71 to 48"),
        (
            {f"{LAST}.lora_magnitude_vector": torch.ones(48)},
            "magnitude_vector, but use_dora is not set",
        ),
        ({f"{LAST}.lora_B.default.weight": torch.ones(48, 8)}, "is stored twice"),
        (
            {f"{name}.lora_A.{name}.weight": torch.ones(1, 1) for name in "xy"},
            r"several adapters \(x, y\)",
        ),
        ({f"{LAST}.lora_B.bias": torch.ones(48)}, "lora_B.bias, but lora_bias is not set"),
        ({f"{LAST}.base_layer.bias": torch.ones(48)}, "down_proj has a bias only in the adapter"),
        (
            {"model.embed_tokens.lora_embedding_A": torch.ones(8, 101)},
            "lora_embedding_B is missing",
        ),
        (
            {f"{LAST}.base_layer.weight": torch.ones(48, 70)},
            "down_proj.weight is not in modules_to_save, and is not the model's",
        ),
        ({"model.embed_tokens.weight": torch.ones(105, 47)}, r"is \[105, 47\], but the model's is"),
        ({"model.norm.weight": torch.full((48,), torch.nan)}, "norm.weight has non-finite"),
        ({"model.norm.scale": torch.ones(48)}, "no tensor named model.norm.scale"),
        ({"score.weight": torch.ones(2, 48)}, "no module named score"),
        ({f"{LAST}.lora_A.weight": torch.ones(8, 0)}, "floating-point matrix"),
        ({"model.layers.0.mlp.experts.3.fc.lora_A.weight": torch.ones(8, 48)}, "on experts"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_named(llama, folder, changes, message):
    edit_tensors(folder, changes)
    assert_refused(llama.load(), folder, message)


DORA = {"use_dora": True, "target_modules": ["down_proj"]}
SAVED_HEAD = {"modules_to_save": ["lm_head"]}
TIED = {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}


@pytest.mark.parametrize(
    ("fields", "changes", "message"),
    [
        (DORA, {f"{LAST}.lora_magnitude_vector": None}, "lora_magnitude_vector is missing"),
        (DORA, {f"{LAST}.lora_magnitude_vector": torch.ones(47)}, "47 values, expected .* 48"),
        (DORA, {f"{LAST}.lora_magnitude_vector": torch.full((48,), torch.inf)}, "non-finite"),
        ({"lora_bias": True}, {"model.layers.0.self_attn.q_proj.lora_B.bias": None}, "is missing"),
        (SAVED_HEAD, {"lm_head.weight": None}, "names lm_head, but the file has no weight"),
        (SAVED_HEAD, {"lm_head.weight": torch.ones(105, 48)}, "lacks the embeddings of the added"),
        (
            SAVED_HEAD,
            {"lm_head.weight": torch.ones(101, 47)},
            r"is \[101, 47\], but the model's is",
        ),
        (SAVED_HEAD, {"lm_head.weight": torch.full((101, 48), torch.nan)}, "non-finite"),
        (SAVED_HEAD, {"lm_head.bias": torch.ones(101)}, "bias only in the adapter"),
        ({"modules_to_save": ["norm"]}, {"model.norm.weight": None}, "names model.norm, but"),
        (
            {"modules_to_save": [LAST]},
            {f"{LAST}.weight": None},
            f"modules_to_save names {LAST}, but the file has no weight",
        ),
        (
            {"target_modules": ["down_proj"], "init_lora_weights": False},
            dict.fromkeys([f"{LAST}.lora_A.weight", f"{LAST}.lora_B.weight"]),
            f"selects {LAST}.*init_lora_weights off.*exclude_modules",
        ),
        ({"labels": 3}, {"score.weight": None}, "SEQ_CLS.*no score.weight"),
        ({"labels": 3}, {"score.weight": torch.ones(3, 47)}, "takes 47 features"),
        (TIED, dict.fromkeys(["lm_head.lora_A.weight", "lm_head.lora_B.weight"]), "weight_tying"),
        (
            TIED,
            {"model.embed_tokens.lora_embedding_A": torch.ones(8, 105)},
            "maps 101 features.*maps 105",
        ),
    ],
)
def test_a_broken_adapter_of_another_kind(llama, tmp_path, fields, changes, message):
    edit_tensors(save_adapter(llama.folder, tmp_path, **fields), changes)
    assert_refused(llama.load(), tmp_path, message)


def test_a_position_embedding_is_refused(tiny, tmp_path):
    save_adapter(tiny["gpt2"].folder, tmp_path, target_modules=["wpe"])
    assert_refused(tiny["gpt2"].load(), tmp_path, "embedding transformer.wpe")


def test_the_classifier_of_an_encoder_is_refused(tmp_path):
    bert = save_model(tmp_path / "base", "bert", intermediate_size=70)
    adapter = save_adapter(bert, tmp_path / "adapter", labels=3)
    with pytest.raises(ValueError, match="pass AutoModelForSequenceClassification as"):
        linfuse.load_model(bert, adapters={"a": adapter})


def test_dora_over_a_row_of_zeros(llama, tmp_path):
    save_adapter(llama.folder, tmp_path, **DORA)
    edit_tensors(tmp_path, {f"{LAST}.lora_B.weight": torch.zeros(48, 8)})
    model = llama.load()
    model.get_submodule(LAST).weight[5] = 0
    assert_refused(model, tmp_path, "down_proj has a row of zeros")


def test_a_copy_of_the_base_may_be_rounded(llama, folder):
    copy = llama.load().lm_head.weight.bfloat16()
    edit_tensors(folder, {"lm_head.base_layer.weight": copy})
    assert_is_wide(llama, folder)


@pytest.mark.parametrize("slots", [2, 3])
def test_an_overflow_is_refused_with_or_without_a_free_slot(llama, folder, device, slots):
    edit_tensors(folder, {f"{LAST}.lora_B.weight": torch.full((48, 8), 1e9)})  # Past fp16's range.
    assert_refused(llama.load(dtype=torch.float16, device=device, slots=slots), folder, "down_proj")


@pytest.mark.parametrize(
    "fields",
    [
        {"target_modules": ["q_proj"]},
        {"exclude_modules": ".*v_proj"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [0, 1], "layers_pattern": "blocks"},
    ],
    ids=str,
)
def test_tensors_that_peft_would_skip_are_refused(llama, folder, fields):
    config = folder / "adapter_config.json"
    short_names = {
        "target_modules": [f"{x}_proj" for x in ("q", "k", "v", "o", "gate", "up", "down")]
    }
    config.write_text(json.dumps({**json.loads(config.read_text()), **short_names, **fields}))
    assert_refused(llama.load(), folder, f"{next(iter(fields))} leaves that module out")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b"\x40" + bytes(20), "damaged"),
        (b"\x02" + bytes(7) + b"{}", "holds nothing"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_broken_tensor_files(llama, folder, content, message):
    (folder / TENSORS).write_bytes(content)
    assert_refused(llama.load(), folder, message)


def test_a_tensor_type_that_safetensors_cannot_load(llama, folder):
    scales = torch.ones(8, 70).to(torch.float8_e8m0fnu)
    edit_tensors(folder, {f"{LAST}.lora_A.weight": scales})
    assert_refused(llama.load(), folder, "(E8M0|e8m0).*16 bits or more")


def test_dora_takes_its_norms_from_an_assigned_embedding(llama, tmp_path):
    fields = {"target_modules": ["embed_tokens"], "use_dora": True}
    folder = save_adapter(llama.folder, tmp_path, **fields)
    edit_tensors(folder, {"model.embed_tokens.base_layer.weight": None})
    logits = []
    for assign in False, True:
        model = llama.load(adapters={})
        model.load_state_dict({k: 1.5 * v for k, v in model.state_dict().items()}, assign=assign)
        model.load_adapter("dora", folder)
        logits.append(model(random_tokens(), adapter_names=["dora"] * 4).logits)
    assert torch.equal(*logits)


def test_a_file_larger_than_memory(llama, folder):
    os.truncate(folder / TENSORS, 1 << 43)  # sparse
    assert_refused(llama.load(), folder, "too many for .* bytes of memory")


def test_incomplete_folders(llama, folder):
    model = llama.load()
    (folder / TENSORS).unlink()
    (folder / "adapter_model.bin").write_bytes(b"PK\x03\x04")
    assert_refused(model, folder, "adapter_model.bin is damaged")
    (folder / "adapter_model.bin").unlink()
    assert_refused(model, folder, f"has no {TENSORS}", FileNotFoundError)
    (folder / "adapter_config.json").unlink()
    assert_refused(model, folder, "has no adapter_config.json", FileNotFoundError)


def test_an_adapter_for_another_family_is_refused(llama, tiny):
    assert_refused(
        llama.load(),
        tiny["gpt2"].adapters["narrow"],
        "no module named .*c_attn.*the adapter's base is",
    )


def test_an_adapter_for_a_deeper_model_is_refused(llama, tmp_path):
    deeper = save_model(tmp_path / "base", "llama", num_hidden_layers=3)
    adapter = save_adapter(deeper, tmp_path / "adapter")
    assert_refused(llama.load(), adapter, "no module named model.layers.2")


def test_an_adapter_on_a_layer_that_the_model_never_calls_is_refused(tmp_path):
    mamba = save_model(tmp_path / "base", "mamba")
    adapter = save_adapter(mamba, tmp_path / "adapter", target_modules=["in_proj", "dt_proj"])
    model = linfuse.load_model(mamba, "int8")
    with pytest.raises(ValueError, match="dt_proj, whose weight the model reads itself"):
        model.load_adapter("new", adapter)
    assert model(random_tokens()).logits.isfinite().all()


def test_the_highest_rank(llama, tmp_path):
    rank_nine = save_adapter(llama.folder, tmp_path / "nine", r=9)
    assert_refused(llama.load(max_rank=8), rank_nine, "rank 9, above load_model's max_rank=8")


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("wide", ValueError, "already loaded"),
        ("__base__", ValueError, "can't be named"),
        ("", ValueError, "can't be named"),
        (3, TypeError, "expected a string"),
    ],
)
def test_bad_adapter_names(llama, folder, name, error, message):
    with pytest.raises(error, match=message):
        llama.load().load_adapter(name, folder)


@pytest.mark.parametrize("targets", [["down_proj"], "all-linear"], ids=str)
def test_a_selected_layer_without_tensors_is_left_alone_as_in_peft(llama, tmp_path, targets):
    folder = save_adapter(llama.folder, tmp_path, target_modules=targets)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": targets}))
    edit_tensors(folder, {f"{LAST}.lora_A.weight": None, f"{LAST}.lora_B.weight": None})
    with pytest.warns(UserWarning, match=f"the config selects {LAST}, but the file has no tensors"):
        model = llama.load(adapters={"pruned": folder})
    expected = llama.peft(adapters={"pruned": folder})(random_tokens()).logits
    assert_logits_close(model(random_tokens(), adapter_names=["pruned"] * 4).logits, expected)
