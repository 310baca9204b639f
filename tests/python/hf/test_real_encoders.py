"""A real reranker, T5 and Whisper, each against PEFT with two adapters in a batch."""

import pytest
import torch
import transformers
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from tiny_models import assert_logits_close, without_peft_advice

import linfuse

NAMES = ["a", "b"]


def served(name, auto, folder, device, **fields):
    try:
        base = getattr(transformers, auto).from_pretrained(name)
    except OSError:
        if not constants.HF_HUB_OFFLINE:
            raise
        pytest.skip(f"{name} is not cached, and HF_HUB_OFFLINE is set")
    with without_peft_advice():
        peft = get_peft_model(base, LoraConfig(target_modules="all-linear", **fields), "a")
        peft.add_adapter("b", LoraConfig(target_modules="all-linear", r=3, **fields))
        for key, parameter in peft.named_parameters():
            if "lora_B" in key or "modules_to_save" in key:
                parameter.data += 0.05 * torch.randn_like(parameter)
        peft.save_pretrained(folder, save_embedding_layers=False)
    model = linfuse.load_model(name, adapters={n: folder / n for n in NAMES}, device=device)
    return model, peft.eval()


@torch.no_grad()
def compare(model, peft, batch, run):
    """Returns the mixed batch's result, and PEFT's for each row with its own adapter."""
    expected = []
    for row, name in enumerate(NAMES):
        peft.set_adapter(name)
        expected.append(run(peft, {key: value[row, None] for key, value in batch.items()})[0])
    batch = {key: value.to(model.device) for key, value in batch.items()}
    with torch.backends.cudnn.flags(enabled=False):
        return run(model, {**batch, "adapter_names": NAMES}).cpu(), expected


def check_logits(model, peft, batch):
    """The rows are the same, so that only their adapters tell them apart."""
    actual, expected = compare(model, peft, batch, lambda m, inputs: m(**inputs).logits)
    assert_logits_close(actual, torch.stack(expected))
    assert (actual[0] - actual[1]).abs().max() > 0.01 * actual.abs().max()


def check_tokens(model, peft, batch):
    def generate(model, inputs):
        return model.generate(**inputs, max_new_tokens=6)

    for actual, expected in zip(*compare(model, peft, batch, generate), strict=True):
        assert len(expected)
        assert torch.equal(actual[: len(expected)], expected)


def test_a_reranker(tmp_path, device):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model, peft = served(
        name, "AutoModelForSequenceClassification", tmp_path, device, task_type="SEQ_CLS"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(["What do bees make?"] * 2, ["Bees make honey."] * 2, return_tensors="pt")
    check_logits(model, peft, batch)


def test_t5(tmp_path, device):
    name = "google-t5/t5-small"
    model, peft = served(name, "AutoModelForSeq2SeqLM", tmp_path, device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(["translate English to German: Bees make honey."] * 2, return_tensors="pt")
    check_logits(model, peft, {**batch, "decoder_input_ids": batch["input_ids"][:, :4]})
    check_tokens(model, peft, batch)


def test_whisper(tmp_path, device):
    name = "openai/whisper-tiny"
    model, peft = served(name, "AutoModelForSpeechSeq2Seq", tmp_path, device)
    chirp = torch.linspace(0, 80, 32000).square().sin().numpy()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    batch = extractor([chirp] * 2, sampling_rate=16000, return_tensors="pt")
    start = torch.full((2, 1), model.config.decoder_start_token_id)
    check_logits(model, peft, {**batch, "decoder_input_ids": start})
    check_tokens(model, peft, batch)
