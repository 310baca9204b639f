"""An input that would have no effect is refused by name."""

import pytest
import torch
from adapter_kinds import BASE, Kinds
from tiny_models import VOCABULARY, assert_logits_close, random_tokens
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

import linfuse


@pytest.fixture(scope="module")
def kinds(tiny, tmp_path_factory):
    return Kinds(tiny["gemma"], "gemma", tmp_path_factory.mktemp("kinds"))


def test_a_checkpoint_that_opens_without_its_tower_takes_text_only(tmp_path):
    text = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 40}
    text |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 16}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.save_pretrained(tmp_path)
    model, tokens = linfuse.load_model(tmp_path, model_class=AutoModelForCausalLM), random_tokens()
    batch = {"input_ids": tokens, "mm_token_type_ids": torch.zeros_like(tokens)}
    assert_logits_close(model(**batch, pixel_values=None).logits, whole(**batch).logits)
    for call in model, model.model:
        with pytest.raises(TypeError, match=r"pixel_values is given, but Qwen3_5\w+ takes no"):
            call(**batch, pixel_values=torch.randn(4, 1536))


@pytest.mark.parametrize(
    "given",
    [
        {"input_features": torch.ones(4, 8)},
        {"pixel_values": [torch.ones(3, 2, 2, dtype=torch.uint8)]},
        {"images": torch.ones(3, 2, 2).numpy()},
        {"decoder_input_ids": random_tokens()},
        {"attn_mask": random_tokens() > 9},
        {"adapter_ids": [0, 0, 0, 0]},
    ],
    ids=lambda given: next(iter(given)),
)
def test_data_under_a_name_that_the_model_lacks(llama, given):
    with pytest.raises(TypeError, match=next(iter(given))):
        llama.load(adapters=None)(random_tokens(), **given)


def test_what_tokenizers_and_trainers_add_is_let_through(llama):
    model, tokens = llama.load(adapters=None), random_tokens()
    added = dict.fromkeys(["token_type_ids", "special_tokens_mask"], torch.zeros_like(tokens))
    added |= {"num_items_in_batch": torch.tensor(3), "return_dict": True}
    assert torch.equal(model(tokens, **added).logits, model(tokens).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["embedding", "saved_ends"])
def test_base_embeddings_do_not_bypass_an_adapter(kinds, kind, dtype, device):
    model, tokens = kinds.load(kind, dtype=dtype, device=device), random_tokens(2, device=device)
    batch = {"inputs_embeds": model.get_input_embeddings()(tokens), "adapter_names": [BASE, kind]}
    for call in model, model.generate:
        with pytest.raises(ValueError, match=r"would bypass the adapter on model\.embed_tokens"):
            call(**batch)


def test_the_callers_own_embeddings_go_in_as_they_are(kinds, device):
    names, tokens = [BASE, "embedding"], random_tokens(2)
    own = kinds.expected(names, lambda model: model.get_input_embeddings()(tokens))
    output = kinds.load(*names, device=device)(inputs_embeds=own.to(device), adapter_names=names)
    assert_logits_close(output.logits.cpu(), kinds.expected(names, lambda m: m(tokens).logits))
