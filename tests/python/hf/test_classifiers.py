"""Sequence classifiers on a causal model, against PEFT on Transformers' classification models."""

import pytest
import torch
from tiny_models import (
    FAMILIES,
    VOCABULARY,
    Checkpoint,
    assert_logits_close,
    base_model,
    peft_alone,
    random_tokens,
    save_adapter,
    save_model,
)

LABELS = {"three": 3, "other_three": 3, "five": 5}


class Classifiers:
    def __init__(self, checkpoint, family, root):
        self.checkpoint = checkpoint
        targets = "all-linear", FAMILIES[family][1], "all-linear"
        self.folders = {
            name: save_adapter(checkpoint.folder, root / name, labels, target_modules=modules)
            for (name, labels), modules in zip(LABELS.items(), targets, strict=True)
        }

    def load(self, **options):
        return self.checkpoint.load(adapters=self.folders | self.checkpoint.adapters, **options)

    def expected(self, name, **batch):
        base = base_model(self.checkpoint.folder, LABELS[name])
        return peft_alone(base, self.folders[name])(**batch).logits


@pytest.fixture(scope="module", params=["llama", "qwen2", "gemma", "gpt2"])
def classifiers(request, tiny, tmp_path_factory):
    return Classifiers(tiny[request.param], request.param, tmp_path_factory.mktemp("classifiers"))


@pytest.fixture
def batch():
    tokens = random_tokens()
    tokens[0, :2] = tokens[1, 4:] = tokens[2, 6:] = 0
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def test_classifiers_of_one_width_give_what_peft_gives(classifiers, batch, device):
    names = ["three", "other_three", "other_three", "three"]
    model = classifiers.load(device=device, head_slots=0)
    tokens, mask = (each.to(device) for each in batch.values())
    logits = model(tokens, attention_mask=mask, adapter_names=names).logits
    expected = {name: classifiers.expected(name, **batch) for name in set(names)}
    assert_logits_close(logits.cpu(), torch.stack([expected[n][i] for i, n in enumerate(names)]))


def test_beside_a_base_row_and_other_adapters(classifiers, batch):
    names = ["three", "__base__", "wide", "five"]
    logits = classifiers.load()(**batch, adapter_names=names).logits
    assert logits.shape == (4, VOCABULARY)
    for row, name in (0, "three"), (3, "five"):
        assert_logits_close(logits[row, : LABELS[name]], classifiers.expected(name, **batch)[row])
        assert logits[row, LABELS[name] :].isneginf().all()
    causal = classifiers.checkpoint.peft()(**batch, adapter_names=["wide", *names[1:3], "wide"])
    assert_logits_close(logits[1:3], causal.logits[[1, 2], [3, 5]])


def test_the_mask_finds_the_last_token_without_a_pad_token(classifiers, batch):
    model, names = classifiers.load(slots=1), ["five"] * 4
    model.config.pad_token_id = None
    logits, *_ = model(**batch, adapter_names=names, return_dict=False)
    assert_logits_close(logits, classifiers.expected("five", **batch))
    # The slot forgets its classifier.
    assert model(**batch, adapter_names=["wide"] * 4).logits.shape == (4, 7, VOCABULARY)


def test_the_cache_and_hidden_states_come_back(classifiers, batch):
    output = classifiers.load()(**batch, adapter_names=["five"] * 4, output_hidden_states=True)
    _, cache, hidden_states = output.to_tuple()
    assert (cache.get_seq_length(), len(hidden_states)) == (7, 3)


def test_what_a_classifier_cannot_do(classifiers, batch):
    model, names = classifiers.load(), ["wide", "three", "wide", "wide"]
    with pytest.raises(ValueError, match=r"generate: .*is a sequence classifier"):
        model.generate(**batch, adapter_names=names)
    for name, value in ("labels", torch.zeros(4)), ("logits_to_keep", 1):
        with pytest.raises(ValueError, match=f"{name} is given"):
            model(**batch, adapter_names=names, **{name: value})


def test_a_model_that_scales_the_states_for_its_head(tmp_path, batch):
    ranks = {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 4}
    base = save_model(
        tmp_path / "base", "minicpm3", intermediate_size=70, dim_model_base=16, **ranks
    )
    adapter = save_adapter(base, tmp_path / "adapter", 3, target_modules=["o_proj"])
    model = Checkpoint(base, {"a": adapter}).load()
    logits = model(**batch, adapter_names=["a", "a", "a", "__base__"]).logits
    assert_logits_close(
        logits[:3, :3], peft_alone(base_model(base, 3), adapter)(**batch).logits[:3]
    )
    assert_logits_close(logits[3], base_model(base)(**batch).logits[3, -1])
