"""Adapters that add, remove or train single tokens, beside others that don't."""

import functools
import json

import pytest
import torch
from family_models import as_batch, tiny_model, translation_rows
from family_table import family
from safetensors.torch import load_file, save_file
from tiny_models import VOCABULARY, assert_logits_close, base_model, random_tokens, save_model
from trained import assert_rows_match, trained
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM, WatermarkingConfig

import linfuse

BASE, ENDS, SOME = "__base__", ["embed_tokens", "lm_head"], ["q_proj"]
ADDED = [VOCABULARY, VOCABULARY + 1]
# How many tokens each adds, and its config.
KINDS = {
    "pad": (1, {"target_modules": SOME}),
    "chat": (4, {"target_modules": SOME, "modules_to_save": ENDS}),
    "saved_head": (3, {"target_modules": SOME, "modules_to_save": ["lm_head"]}),
    "lora": (2, {"target_modules": ENDS}),
    "dora": (2, {"target_modules": ENDS, "use_dora": True}),
    "trained": (0, {"target_modules": SOME, "trainable_token_indices": [9, 4]}),
    "trained_added": (3, {"target_modules": SOME, "trainable_token_indices": [7, *ADDED]}),
    "trained_apart": (
        0,
        {"target_modules": SOME, "trainable_token_indices": {"embed_tokens": [4], "lm_head": [6]}},
    ),
    "fewer": (-6, {"target_modules": SOME}),
    "fewer_dora": (-6, {"target_modules": ENDS, "use_dora": True}),
    "fewer_saved": (-6, {"target_modules": SOME, "modules_to_save": ENDS}),
    "twice": (0, {"target_modules": SOME, "modules_to_save": ENDS, "save": True}),
}
BASES = {
    "tied": ("llama", {}),
    "biased head": ("phi", {"intermediate_size": 70}),
    "soft cap": ("gemma2", {"intermediate_size": 70, "num_key_value_heads": 2, "head_dim": 12}),
}


class Vocabularies:
    def __init__(self, root, family, fields):
        self.root, self.folder = root, save_model(root / "base", family, **fields)
        self.judge = functools.cache(self._judge)

    def _judge(self, kind):
        base = base_model(self.folder)
        if kind == BASE:
            return base.requires_grad_(False)
        added, fields = KINDS[kind]
        base.resize_token_embeddings(VOCABULARY + added, mean_resizing=False)
        return trained(base, self.root / kind, task_type="CAUSAL_LM", **fields)

    def load(self, names, **options):
        adapters = {name: self.root / name for name in names if self.judge(name) and name != BASE}
        return linfuse.load_model(self.folder, adapters=adapters, **options)

    def rows(self, names):
        """Each has its adapter's last token, and those that some adapters train."""
        tokens = random_tokens(len(names)) % 90
        tokens[:, 1:4] = torch.tensor([4, 7, 9])
        for row, name in zip(tokens, names, strict=True):
            row[5] = VOCABULARY - 1 + KINDS.get(name, [0])[0]
        return [{"input_ids": row} for row in tokens.split(1)]


@pytest.fixture(scope="module", params=BASES)
def served(request, tmp_path_factory):
    return Vocabularies(tmp_path_factory.mktemp("tokens"), *BASES[request.param])


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return Vocabularies(tmp_path_factory.mktemp("tokens"), *BASES["tied"])


def check(model, served, names):
    rows = served.rows(names)
    logits = model(**as_batch(rows, model.device), adapter_names=names).logits
    assert_rows_match(logits, list(map(served.judge, names)), rows)


def test_all_kinds_in_one_batch_and_each_alone(served, device):
    model = served.load(KINDS, device=device)
    check(model, served, [*KINDS, BASE])
    for kind in KINDS:
        check(model, served, [kind])


def test_every_kind_follows_every_other_in_one_slot(tied, device):
    names = ["chat", "lora", "fewer_saved", "trained"]
    model = tied.load(names, slots=1, device=device)
    for first in names:
        for second in names:
            check(model, tied, [first, BASE])
            check(model, tied, [BASE, second])


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"guidance_scale": 1.5}], ids=["greedy", "beams", "guidance"]
)
def test_generate(served, options, device):
    names = ["chat", BASE, "fewer", "trained_added", "lora"]
    rows = served.rows(names)
    options = {**options, "min_new_tokens": 10, "max_new_tokens": 10}
    model = served.load(names, device=device)
    actual = model.generate(**as_batch(rows, device), adapter_names=names, **options)
    expected = [
        served.judge(n).generate(**row, **options) for n, row in zip(names, rows, strict=True)
    ]
    assert torch.equal(actual.cpu(), torch.cat(expected))
    assert model.config.vocab_size == VOCABULARY


@pytest.mark.parametrize("kind", ["chat", "fewer"])
def test_transition_scores(tied, kind):
    model, tokens = tied.load([kind]), random_tokens() % 90
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_scores": True}
    output = model.generate(tokens, adapter_names=kind, **options)
    chosen = torch.stack(output.scores, 1).gather(2, output.sequences[:, -3:, None])[..., 0]
    assert torch.equal(model.compute_transition_scores(output.sequences, output.scores), chosen)


def test_a_watermark_needs_one_vocabulary(tied):
    model, tokens = tied.load(["chat"]), random_tokens(2)
    options = {"watermarking_config": WatermarkingConfig(), "max_new_tokens": 4}
    expected = tied.judge("chat").generate(input_ids=tokens, **options)
    assert torch.equal(model.generate(tokens, adapter_names="chat", **options), expected)
    with pytest.raises(ValueError, match="a watermark depends on the size of the vocabulary"):
        model.generate(tokens, adapter_names=["chat", BASE], **options)


@pytest.mark.parametrize("kind", ["chat", "fewer"])
def test_the_loss(served, kind):
    [row] = served.rows([kind])
    ours = served.load([kind])(**row, labels=row["input_ids"], adapter_names=kind).loss
    torch.testing.assert_close(ours, served.judge(kind)(**row, labels=row["input_ids"]).loss)


def test_an_added_token_may_pad_any_row_and_do_nothing_else_there(tied):
    names, tokens = ["pad", BASE], random_tokens(2)
    model, mask = tied.load(names), torch.ones_like(tokens)
    tokens[1, :2], mask[1, :2] = VOCABULARY, 0
    logits = model(tokens, attention_mask=mask, adapter_names=names).logits
    assert_logits_close(logits[1, 2:, :-1], tied.judge(BASE)(tokens[1:, 2:]).logits[0])
    for call in model, model.generate:
        with pytest.raises(ValueError, match=r"the token 101 in row 1, whose .* has 101 tokens"):
            call(tokens, adapter_names=names)


@pytest.mark.parametrize(("kind", "tokens"), [("pad", 1), ("trained", 2), ("trained_added", 4)])
def test_memory_follows_the_rows_that_differ(tied, kind, tokens):
    def footprint(name):
        return tied.load([name], head_slots=0).get_memory_footprint()

    a_row_and_its_index = 48 * 4 + 8
    assert footprint(kind) - footprint("fewer") == 2 * tokens * a_row_and_its_index


def test_added_tokens_that_were_all_trained_need_no_table(tied, tmp_path):
    def save(folder, **fields):
        base = base_model(tied.folder)
        base.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
        return trained(base, tmp_path / folder, save=False, **fields)

    judge, model = save("all", trainable_token_indices=ADDED), tied.load([])
    model.load_adapter("all", tmp_path / "all")
    row = {"input_ids": torch.tensor([[5, *ADDED]])}
    assert_rows_match(model(**row, adapter_names="all").logits, [judge], [row])
    for fields in {"trainable_token_indices": ADDED[1:]}, {"target_modules": ENDS}:
        save("some", **fields)
        with pytest.raises(ValueError, match=r"lacks the added rows.*save_embedding_layers=True"):
            model.load_adapter("some", tmp_path / "some")


@pytest.mark.parametrize("dora", [False, True])
def test_a_table_that_is_not_the_bases_is_used_as_peft_uses_it(tied, tmp_path, dora, device):
    base = base_model(tied.folder)
    base.lm_head.weight.data += 0.1 * torch.randn(VOCABULARY, 48)
    judge = trained(base, tmp_path, target_modules=ENDS, use_dora=dora)
    model, rows = tied.load([], device=device), tied.rows([BASE, BASE])
    model.load_adapter("a", tmp_path)
    logits = model(**as_batch(rows, device), adapter_names=["a", BASE]).logits
    assert_rows_match(logits, [judge, tied.judge(BASE)], rows)


@pytest.mark.parametrize(
    ("name", "auto"), [("t5", AutoModelForSeq2SeqLM), ("bert", AutoModelForMaskedLM)]
)
def test_models_with_encoders(tmp_path, name, auto, device):
    plain = tiny_model(name, auto.__name__.removeprefix("AutoModel"))
    plain.save_pretrained(tmp_path / "base")
    base = auto.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    judge = trained(base, tmp_path / "a", trainable_token_indices=[5, ADDED[0]], bias="all")
    rows = translation_rows(plain, 2)
    for tokens in rows[0].values():
        tokens[0, :3] = torch.tensor([5, *ADDED])
    rows = rows if name == "t5" else [{"input_ids": row["input_ids"]} for row in rows]
    model = linfuse.load_model(tmp_path / "base", adapters={"a": tmp_path / "a"}, device=device)
    logits = model(**as_batch(rows, device), adapter_names=["a", BASE]).logits
    assert_rows_match(logits, [judge, plain], rows)


def test_trained_tokens_reach_a_tied_head_that_is_stored_quantised(tmp_path):
    base = base_model(save_model(tmp_path / "dense", "llama"))
    codes = (64 * base.lm_head.weight.data).to(torch.float8_e4m3fn)
    base.lm_head.weight.data.copy_(codes.float() / 64)
    base.save_pretrained(folder := tmp_path / "fp8")
    head = {"lm_head.weight": codes, "lm_head.weight_scale": torch.tensor(1 / 64)}
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
    settings = {"quantization": {"quant_algo": "W8A16_FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))

    judge = trained(base, tmp_path / "a", trainable_token_indices=[4, 9], target_modules=SOME)
    model, row = linfuse.load_model(folder, adapters={"a": tmp_path / "a"}), random_tokens(1)
    assert model.lm_head.weight.format == "fp8"
    assert_logits_close(model(row, adapter_names="a").logits, judge(row).logits)


def test_training_a_token_lets_no_unknown_one_in(tied):
    with pytest.raises(IndexError):
        tied.load(["trained"])(torch.tensor([[5, VOCABULARY]]), adapter_names="trained")


def original(name):
    model = family(name).model()
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model


def resized_judge(name, folder, added):
    base = original(name)
    base.save_pretrained(folder / "base")
    base.resize_token_embeddings(VOCABULARY + added, mean_resizing=False)
    return trained(base, folder / "a", save=True, target_modules=["gate_proj", "fc1"])


@pytest.mark.parametrize("added", [2, -3])
@pytest.mark.parametrize("name", ["t5gemma", "bart", "marian"])
def test_a_decoder_reads_and_writes_its_own_tokens(tmp_path, name, added, device):
    judges = [resized_judge(name, tmp_path, added), original(name)]
    model = linfuse.load_model(tmp_path / "base", adapters={"a": tmp_path / "a"}, device=device)
    tokens, names = random_tokens(2) % 90, ["a", BASE]
    tokens[0, 2] = VOCABULARY + added - 1
    rows = [{"input_ids": row, "decoder_input_ids": row} for row in tokens.split(1)]
    assert_rows_match(model(**as_batch(rows, device), adapter_names=names).logits, judges, rows)

    first = {"input_ids": tokens[:1], "labels": tokens[:1]}
    loss = model(**as_batch([first], device), adapter_names="a").loss
    assert_logits_close(loss.cpu(), judges[0](**first).loss)

    options = {"num_beams": 2, "min_new_tokens": 4, "max_new_tokens": 4}
    pairs = zip(judges, tokens.split(1), strict=True)
    expected = torch.cat([judge.generate(input_ids=row, **options) for judge, row in pairs])
    actual = model.generate(tokens.to(device), adapter_names=names, **options)
    assert torch.equal(actual.cpu(), expected)


def test_a_second_table_of_tokens_that_the_file_lacks(tmp_path):
    resized_judge("gemma4_text", tmp_path, 2)
    with pytest.raises(ValueError, match=r"looks them up in model\.embed_tokens_per_layer too"):
        linfuse.load_model(tmp_path / "base", adapters={"a": tmp_path / "a"})
