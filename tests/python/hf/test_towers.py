"""Images and audio get the adapter of the row whose prompt has their placeholder tokens."""

import functools
import gc
import weakref

import pytest
import torch
from tiny_models import VOCABULARY, Checkpoint, assert_logits_close, peft_alone, save_adapter
from transformers import AutoConfig, AutoModelForCausalLM

BASE = "__base__"
PLACEHOLDER = VOCABULARY - 1
LENGTH = 16
_LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = {
    **_LAYERS,
    **{"vocab_size": VOCABULARY, "intermediate_size": 40, "num_key_value_heads": 1, "head_dim": 16},
    "initializer_range": 0.2,
}
_GEMMA4_TEXT = {**_TEXT, "global_head_dim": 16, "hidden_size_per_layer_input": 0}


class Served:
    """`targets` are the modules of each adapter."""

    def __init__(self, root, config, targets, device):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            if name.endswith("mm_input_projection_weight"):  # It starts at zero.
                torch.nn.init.normal_(parameter)
        model.save_pretrained(root / "base")
        adapters = {
            name: save_adapter(root / "base", root / name, target_modules=each, lora_alpha=alpha)
            for alpha, (name, each) in zip((16, 48, 32), targets.items(), strict=False)
        }
        self.checkpoint = Checkpoint(root / "base", adapters)
        self.model = self.checkpoint.load(device=device)
        self.device = device
        self.peft = functools.cache(self._peft)

    def _peft(self, name):
        base = AutoModelForCausalLM.from_pretrained(self.checkpoint.folder)
        return peft_alone(base, self.checkpoint.adapters.get(name)).to(self.device)

    def prompts(self, placeholders):
        """For each row, how many placeholders each of its items has."""
        tokens = torch.randint(3, PLACEHOLDER - 2, (len(placeholders), LENGTH))
        for row, counts in zip(tokens, placeholders, strict=True):
            for index, count in enumerate(counts):
                row[1 + 5 * index :][:count] = PLACEHOLDER
        return tokens.to(self.device)


@pytest.fixture(scope="module", autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=False):
        yield


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory, device):
    vision = {**_LAYERS, "intermediate_size": 40, "image_size": 16, "patch_size": 4}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=_TEXT,
        vision_config={**vision, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=PLACEHOLDER,
        initializer_range=0.2,
    )
    targets = {"a": ["q_proj", "v_proj"], "b": "all-linear", "text": ["down_proj"]}
    return Served(tmp_path_factory.mktemp("gemma3"), config, targets, device)


def with_images(served, counts):
    """The batch, and each of its rows as a batch."""
    tokens = served.prompts([[4] * count for count in counts])
    images = torch.randn(sum(counts), 3, 16, 16).to(served.device)

    def batch(tokens, images):
        types = (tokens == PLACEHOLDER).long()
        text = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        return {**text, "token_type_ids": types, "pixel_values": images} if len(images) else text

    return batch(tokens, images), list(map(batch, tokens.split(1), images.split(counts)))


BATCHES = [
    (["a"], [1]),
    (["a", "a"], [0, 3]),
    (["a", "b"], [2, 0]),
    (["a", "b"], [1, 1]),
    (["a", BASE, "b"], [0, 1, 2]),
    (["text", "b", BASE, "a"], [1, 3, 2, 1]),
]


@pytest.mark.parametrize(("names", "counts"), BATCHES, ids=str)
def test_images_in_forward(gemma3, names, counts):
    batch, rows = with_images(gemma3, counts)
    expected = [gemma3.peft(name)(**row).logits for name, row in zip(names, rows, strict=True)]
    assert_logits_close(gemma3.model(**batch, adapter_names=names).logits, torch.cat(expected))


@pytest.mark.parametrize(
    "method",
    [{}, {"num_beams": 2}, {"do_sample": True, "top_k": 1, "num_return_sequences": 2}],
    ids=str,
)
@pytest.mark.parametrize(("names", "counts"), BATCHES[::2] + BATCHES[-1:], ids=str)
def test_images_in_generate(gemma3, names, counts, method):
    def logits(model, **batch):
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "return_dict_in_generate": True}
        return torch.stack(model.generate(**batch, **method, **options, output_logits=True).logits)

    batch, rows = with_images(gemma3, counts)
    expected = [logits(gemma3.peft(name), **row) for name, row in zip(names, rows, strict=True)]
    assert_logits_close(logits(gemma3.model, **batch, adapter_names=names), torch.cat(expected, 1))


@pytest.mark.parametrize(
    ("names", "runs"),
    [(["text", BASE, "a"], 1), (["a", "a", "b"], 1), (["a", "text", "b"], 2)],
    ids=str,
)
def test_a_tower_runs_once_for_each_adapter_that_changes_an_image(gemma3, names, runs):
    batch, _ = with_images(gemma3, [1, 1, 0])
    calls = []
    with gemma3.model.model.vision_tower.register_forward_hook(lambda *_: calls.append(1)):
        gemma3.model(**batch, adapter_names=names)
    assert len(calls) == runs


def test_images_without_tokens_to_place_them_are_refused_in_a_mixed_batch(gemma3):
    model, (batch, _) = gemma3.model, with_images(gemma3, [2, 0])
    expected = model(**batch, adapter_names=["a", "a"]).logits
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    assert torch.equal(model(**batch, adapter_names=["a", "a"]).logits, expected)
    with pytest.raises(RuntimeError, match=r"vision_tower.*adapters are unknown"):
        model(**batch, adapter_names=["a", "b"])


def test_the_tower_alone_takes_no_adapters_and_its_results_bypass_none(gemma3):
    model, (batch, _) = gemma3.model, with_images(gemma3, [1])
    images = batch.pop("pixel_values")
    for part in model.get_image_features, model.model.vision_tower:
        with pytest.raises(TypeError, match="adapter_names goes to"):
            part(images, adapter_names=["a"])
    encoded = {"image": model.get_image_features(images)}
    with pytest.raises((TypeError, ValueError), match="mm_encoder_outputs"):
        model(**batch, mm_encoder_outputs=encoded, adapter_names=["a"])


def test_dropping_the_model_frees_its_tower_at_once(gemma3):
    model = gemma3.checkpoint.load()
    gc.disable()
    try:
        gc.collect()
        tower = weakref.ref(model.model.vision_tower)
        del model
        assert tower() is None
    finally:
        gc.enable()


def test_clips_of_audio_that_are_padded_to_one_length(tmp_path, device):
    audio = {**_LAYERS, "output_proj_dims": 24, "subsampling_conv_channels": [16, 4]}
    config = AutoConfig.for_model(
        "gemma4",
        text_config=_GEMMA4_TEXT,
        audio_config={**audio, "initializer_range": 0.2},
        audio_token_id=PLACEHOLDER,
    )
    served = Served(tmp_path, config, {"a": "all-linear", "b": "all-linear"}, device)
    names, counts, placeholders = ["a", BASE, "b"], [2, 0, 1], [[4, 2], [], [3]]
    tokens, clips = served.prompts(placeholders), torch.randn(3, 16, 16).to(device)
    masks = (torch.arange(16) < 4 * torch.tensor([[4], [2], [3]])).to(device)

    def logits(model, tokens, clips, masks, **options):
        audio = {"input_features": clips, "input_features_mask": masks} if len(clips) else {}
        return model(input_ids=tokens, **audio, **options).logits

    rows = map(served.peft, names), tokens.split(1), clips.split(counts), masks.split(counts)
    expected = torch.cat(list(map(logits, *rows)))
    assert_logits_close(logits(served.model, tokens, clips, masks, adapter_names=names), expected)


def test_images_of_different_sizes(tmp_path, device):
    vision = {**_LAYERS, "intermediate_size": 40, "num_key_value_heads": 2, "head_dim": 16}
    vision |= {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 4}
    config = AutoConfig.for_model(
        "gemma4", text_config=_GEMMA4_TEXT, vision_config=vision, image_token_id=PLACEHOLDER
    )
    served = Served(tmp_path, config, {"a": "all-linear", "b": "all-linear"}, device)
    names, counts = ["a", BASE, "b"], [2, 0, 1]
    tokens, patches = served.prompts([[2, 4], [], [4]]), torch.rand(3, 16, 12).to(device)
    places = torch.tensor([[[x, y] for y in range(4) for x in range(4)]] * 3, device=device)
    places[0, 8:] = -1

    def logits(model, tokens, patches, places, **options):
        images = {"pixel_values": patches, "image_position_ids": places} if len(patches) else {}
        return model(input_ids=tokens, **images, **options).logits

    rows = map(served.peft, names), tokens.split(1), patches.split(counts), places.split(counts)
    actual = logits(served.model, tokens, patches, places, adapter_names=names)
    assert_logits_close(actual, torch.cat(list(map(logits, *rows))))
