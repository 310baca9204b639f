"""Each row keeps its adapter from an encoder's input to the last token that is generated."""

import pytest
import torch
from family_models import as_batch, text_rows, tiny_model
from family_table import family
from tiny_models import assert_logits_close, word_tokenizer
from trained import assert_rows_match, trained

import linfuse

NAMES = ["a", "__base__", "b"]
TIMESTAMPS = 90


def serve(folder, make, **options):
    make().save_pretrained(folder / "base")
    judges = {
        name: trained(make(), folder / name, target_modules="all-linear", r=rank, bias=bias)
        for name, rank, bias in [("a", 4, "none"), ("b", 2, "all")]
    }
    model = linfuse.load_model(folder / "base", adapters={n: folder / n for n in judges}, **options)
    return model, [judges.get(name) or make().requires_grad_(False) for name in NAMES]


def t5():
    return tiny_model("t5", "ForSeq2SeqLM", decoder_start_token_id=0)


def whisper():
    model = family("whisper").model()
    model.generation_config.update(suppress_tokens=None, begin_suppress_tokens=None)
    return model


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=False):
        yield


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["t5", "bart", "whisper", "moonshine"])
def test_generate(tmp_path, name, beams, device):
    make = {"t5": t5, "whisper": whisper}.get(name, family(name).model)
    model, judges = serve(tmp_path, make, device=device)
    rows = [dict([next(iter(row.items()))]) for row in family(name).rows(model, 3)]
    options = {"num_beams": beams, "min_new_tokens": 4, "max_new_tokens": 4}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    actual = model.generate(**as_batch(rows, device), adapter_names=NAMES, **options)
    expected = [judge.generate(**row, **options) for judge, row in zip(judges, rows, strict=True)]
    assert torch.equal(actual.sequences.cpu(), torch.cat([each.sequences for each in expected]))
    scores = [each.scores[0].exp() if beams == 1 else each.sequences_scores for each in expected]
    own = actual.scores[0].exp() if beams == 1 else actual.sequences_scores
    assert_logits_close(own.cpu(), torch.cat(scores))


@pytest.mark.parametrize("beams", [1, 3])
def test_whisper_drops_the_clips_that_have_ended(tmp_path, beams, device):
    model, judges = serve(tmp_path, whisper, device=device)
    for each in model, *judges:
        each.generation_config.no_timestamps_token_id = TIMESTAMPS
    clips, lengths = torch.randn(3, 8, 64), [20, 30, 64]
    mask = (torch.arange(64) < torch.tensor(lengths)[:, None]).long()
    options = {"return_timestamps": True, "max_new_tokens": 4, "num_beams": beams}
    batch = {"input_features": clips.to(device), "attention_mask": mask.to(device)}
    rows = []
    with model.get_encoder().register_forward_hook(lambda _, x, y: rows.append(len(y[0]))):
        actual = model.generate(**batch, adapter_names=NAMES, **options).cpu()
    assert {1, 3} <= set(rows)
    for row, judge in enumerate(judges):
        [expected] = judge.generate(input_features=clips[row, None, :, : lengths[row]], **options)
        assert torch.equal(actual[row, : len(expected)], expected)
    with pytest.raises(ValueError, match="several temperatures"):
        model.generate(**batch, adapter_names=NAMES, temperature=(0.0, 0.5), **options)


def test_a_callers_own_encoding_needs_the_active_adapter(tmp_path):
    model, (judge, *_) = serve(tmp_path, t5)
    batch = as_batch(text_rows(None, 2))
    with pytest.raises(ValueError, match=r"encoder_outputs would bypass the adapter on encoder\."):
        model.generate(encoder_outputs=model.get_encoder()(**batch), adapter_names="a")
    model.set_adapter("a")
    actual = model.generate(encoder_outputs=model.get_encoder()(**batch), max_new_tokens=4)
    assert torch.equal(actual, judge.generate(**batch, max_new_tokens=4))


@pytest.mark.parametrize("weights", [None, "int8"])
def test_the_layers_that_t5_keeps_in_fp32(tmp_path, weights, device):
    def overflowing():
        model = t5()
        model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 3e5
        return model

    model, judges = serve(tmp_path, overflowing, weights=weights, dtype="fp16", device=device)
    rows = family("t5").rows(None, 3)
    logits = model(**as_batch(rows, device), adapter_names=NAMES).logits
    assert_rows_match(logits, judges, rows, 5e-2 if weights else 1e-2)


def test_the_commands(tmp_path, command):
    _, (judge, *_) = serve(tmp_path, t5)
    tokenizer = word_tokenizer()
    tokenizer.save_pretrained(tmp_path / "base")
    words = "--device", "cpu", "--raw", "--max-new-tokens", 4, f"-aa={tmp_path / 'a'}"
    status, output, _ = command("generate", tmp_path / "base", *words, "-p", "w5 w6 w7", "a")
    [answer] = judge.generate(input_ids=torch.tensor([[5, 6, 7]]), max_new_tokens=4)
    assert status == 0
    assert f"  a  {tokenizer.decode(answer[1:], skip_special_tokens=True)}\n" in output

    assert command("quantize", tmp_path / "base", "--format", "fp8", "-o", tmp_path / "out")[0] == 0
    batch = as_batch(family("t5").rows(None, 2))
    stored, on_load = (
        linfuse.load_model(tmp_path / "out"),
        linfuse.load_model(tmp_path / "base", "fp8"),
    )
    assert torch.equal(stored(**batch).logits, on_load(**batch).logits)
    assert_logits_close(
        stored(**batch).logits, type(t5()).from_pretrained(tmp_path / "out")(**batch).logits
    )

    tiny_model("bert", "").save_pretrained(tmp_path / "bert")
    assert "BertModel, which makes no text" in command("generate", tmp_path / "bert", "-p", "w5")[2]
