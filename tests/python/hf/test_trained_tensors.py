"""Trained norms, biases, whole layers and the heads of encoders, in mixed batches."""

import pytest
import torch
from family_models import as_batch, text_rows, tiny_model
from family_table import family
from tiny_models import base_model, random_tokens, save_model, word_tokenizer
from trained import assert_rows_match, trained
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    pipeline,
)

import linfuse

BASE = "__base__"
NORMS = ["input_layernorm", "post_attention_layernorm", "q_norm", "norm", "ln_1", "ln_f"]
KINDS = {
    "norms": {"modules_to_save": NORMS},
    "all_biases": {"bias": "all"},
    "own_biases": {"bias": "lora_only", "target_modules": "all-linear", "use_dora": True},
    "both_biases": {"bias": "all", "lora_bias": True, "modules_to_save": NORMS},
    "layers": {"modules_to_save": ["o_proj", "attn.c_proj", "dense"]},
}


def check(folder, judges, rows, device="cpu", **options):
    adapters = {name: folder / name for name in judges if name != BASE}
    model = linfuse.load_model(folder / "base", adapters=adapters, device=device, **options)
    with torch.backends.cudnn.flags(enabled=False):
        output = model(**as_batch(rows, device), adapter_names=list(judges))[0]
    assert_rows_match(output, judges.values(), rows)
    return model


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "phi", "gemma2"])
def test_beside_each_other_and_the_base(tmp_path, name, device):
    fields = {"attention_bias": True} if name in ("qwen3", "gemma2") else {}
    tiny_model(name, **fields).save_pretrained(tmp_path / "base")
    judges = {k: trained(base_model(tmp_path / "base"), tmp_path / k, **KINDS[k]) for k in KINDS}
    judges[BASE] = base_model(tmp_path / "base")
    rows = text_rows(None, len(judges))
    model = check(tmp_path, judges, rows, device)

    options = {"min_new_tokens": 10, "max_new_tokens": 10}
    batch = {**as_batch(rows, device), "attention_mask": torch.ones(len(rows), 7, device=device)}
    expected = [j.generate(**row, **options) for j, row in zip(judges.values(), rows, strict=True)]
    actual = model.generate(**batch, **options, adapter_names=list(judges))
    assert torch.equal(actual.cpu(), torch.cat(expected))


def test_in_a_tower_and_its_projector(tmp_path, device):
    llava = family("llava")
    llava.model().save_pretrained(tmp_path / "base")
    kinds = {
        "a": {"modules_to_save": ["multi_modal_projector", "layer_norm1"]},
        "b": {"bias": "all"},
    }
    judges = {
        name: trained(llava.model(), tmp_path / name, target_modules=["down_proj"], **fields)
        for name, fields in kinds.items()
    }
    check(tmp_path, {BASE: llava.model(), **judges}, llava.rows(None, 3), device)


def test_a_norm_takes_its_own_size(llama, tmp_path):
    def footprint(name, **fields):
        trained(base_model(llama.folder), tmp_path / name, **fields)
        return llama.load(adapters={name: tmp_path / name}).get_memory_footprint()

    assert footprint("norm", modules_to_save=["norm"]) - footprint("plain") == 48 * 4


def test_a_replaced_norm_refuses_its_adapter(llama, tmp_path):
    trained(base_model(llama.folder), tmp_path, modules_to_save=["norm"])
    model = llama.load(adapters={"a": tmp_path})
    model.model.norm = torch.nn.RMSNorm(48)
    with pytest.raises(ValueError, match=r"it changes model\.norm, which the model no longer has"):
        model(random_tokens(), adapter_names="a")


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("llama", {"modules_to_save": ["k_proj"]}, "k_proj, which is fused with others"),
        ("mamba", {"bias": "all"}, r"conv1d\.bias, but the model reads such tensors itself"),
        ("bloom", {"bias": "all"}, r"4h_to_h\.bias, but the model reads such tensors itself"),
    ],
)
def test_what_rows_cannot_differ_in(tmp_path, name, fields, message):
    sliced = {"pretraining_tp": 2, "slow_but_exact": True} if name == "bloom" else {}
    folder = save_model(tmp_path / "base", name, **sliced)
    trained(
        base_model(folder),
        tmp_path,
        target_modules=["q_proj", "in_proj", "query_key_value"],
        **fields,
    )
    with pytest.raises(ValueError, match=f"{message}.*merge_and_unload"):
        linfuse.load_model(folder, adapters={"a": tmp_path})


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "deberta-v2", "llama"])
def test_classifiers_with_their_own_labels_on_a_base_that_has_none(tmp_path, name, device):
    fields = family(name).fields if name == "deberta-v2" else {}
    tiny_model(name, "", **fields, pad_token_id=0).save_pretrained(tmp_path / "base")
    auto, judges = AutoModelForSequenceClassification, {}
    for adapter, labels, bias in ("three", 3, "all"), ("one", 1, "none"):
        base = auto.from_pretrained(tmp_path / "base", num_labels=labels)
        options = {"modules_to_save": ["pre_classifier", "pooler"], "target_modules": "all-linear"}
        judges[adapter] = trained(
            base, tmp_path / adapter, task_type="SEQ_CLS", bias=bias, **options
        )
    model = check(tmp_path, judges, text_rows(None, 2), device, model_class=auto)
    tokens = random_tokens(2, device=device)
    assert model(tokens, adapter_names="one").logits.shape == (2, 1)
    for names in None, ["one", BASE]:
        with pytest.raises(
            ValueError, match=r"has no weights for .*, so every row needs an adapter"
        ):
            model(tokens, adapter_names=names)
    with pytest.raises(
        ValueError, match=r"pass AutoModelForSequenceClassification as .*model_class"
    ):
        linfuse.load_model(tmp_path / "base", adapters={"a": tmp_path / "one"})


def test_token_classifiers(tmp_path):
    auto = AutoModelForTokenClassification
    tiny_model("bert", "ForTokenClassification").save_pretrained(tmp_path / "base")
    options = {"num_labels": 5, "ignore_mismatched_sizes": True}
    judge = trained(
        auto.from_pretrained(tmp_path / "base", **options), tmp_path / "a", task_type="TOKEN_CLS"
    )
    check(tmp_path, {BASE: auto.from_pretrained(tmp_path / "base"), "a": judge}, text_rows(None, 2))


def test_a_pooler_that_the_checkpoint_lacks_gives_nothing(tmp_path):
    tiny_model("roberta", "ForMaskedLM").save_pretrained(tmp_path)
    output = linfuse.load_model(tmp_path, model_class=AutoModel)(random_tokens())
    expected = AutoModel.from_pretrained(tmp_path)(random_tokens()).last_hidden_state
    torch.testing.assert_close(output.last_hidden_state, expected)
    assert output.pooler_output is None


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_pipelines_and_losses_count_an_adapters_own_labels(tmp_path, name):
    auto, names = AutoModelForSequenceClassification, {0: "no", 1: "yes"}
    tiny_model(name, "ForSequenceClassification", id2label=names, pad_token_id=0).save_pretrained(
        tmp_path / "base"
    )
    judges = {BASE: auto.from_pretrained(tmp_path / "base")}
    for adapter, labels in ("one", 1), ("three", 3):
        base = auto.from_pretrained(
            tmp_path / "base", num_labels=labels, ignore_mismatched_sizes=True
        )
        judges[adapter] = trained(base, tmp_path / adapter, task_type="SEQ_CLS")
    model = check(tmp_path, judges, text_rows(None, 3))

    def classify(each):
        run = pipeline("text-classification", each, tokenizer=word_tokenizer(), device="cpu")
        return {result["label"]: result["score"] for result in run("w5 w6", top_k=None)}

    for adapter in "one", "three", BASE:
        model.set_adapter(adapter)
        assert classify(model) == pytest.approx(classify(judges[adapter]), abs=1e-4)
    model.set_adapter("three")
    for adapter, labels in ("one", [0.5, 2.0]), ("three", [2, 0]), (BASE, [1, 0]):
        batch = {"input_ids": random_tokens(2), "labels": torch.tensor(labels)}
        loss = model(**batch, adapter_names=adapter).loss
        torch.testing.assert_close(loss, judges[adapter](**batch).loss)
    model.delete_adapter("three")
    assert model.config.id2label == names
