"""adapter_names: each row keeps its adapter, however the model is called."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
import torch
from tiny_models import MIXED, assert_logits_close, left_padded_batch, random_tokens
from transformers import GenerationConfig

PATIENCE_SECONDS = 60


@pytest.fixture(scope="module")
def model(llama, device):
    return llama.load(device=device)


@pytest.fixture(scope="module")
def peft(llama, device):
    return llama.peft(device)


@pytest.fixture
def tokens(device):
    return random_tokens(device=device)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"num_beams": 3, "num_return_sequences": 2}, {"use_cache": False}],
    ids=str,
)
def test_decoding_methods_match_peft(model, peft, device, options):
    batch = {**left_padded_batch(device), "adapter_names": MIXED, "max_new_tokens": 5, **options}
    assert torch.equal(model.generate(**batch), peft.generate(**batch))


def test_sampled_sequences_keep_their_prompts_adapter(model, peft, device):
    batch = {**left_padded_batch(device), "adapter_names": MIXED, "max_new_tokens": 5}
    sampled = model.generate(**batch, do_sample=True, top_k=1, num_return_sequences=3)
    assert torch.equal(sampled, peft.generate(**batch).repeat_interleave(3, dim=0))


def test_a_static_cache_gives_the_same_text(model, peft, device):
    batch = {**left_padded_batch(device), "adapter_names": MIXED, "max_new_tokens": 5}
    assert torch.equal(
        model.generate(**batch, cache_implementation="static"), peft.generate(**batch)
    )


def test_embeddings_as_input(model, tokens):
    embeddings = model.get_input_embeddings()(tokens)
    expected = model(tokens, adapter_names=MIXED).logits
    assert torch.equal(model(inputs_embeds=embeddings, adapter_names=MIXED).logits, expected)


def test_inference_mode(model, tokens):
    with torch.inference_mode():
        logits = model(tokens, adapter_names=MIXED).logits
    assert torch.equal(logits, model(tokens, adapter_names=MIXED).logits)


def test_no_names_means_the_base_even_after_a_failed_call(model, peft, tokens):
    def fail(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.generate(tokens, adapter_names=MIXED, max_new_tokens=2, logits_processor=[fail])
    assert_logits_close(model(tokens).logits, peft(tokens, adapter_names=["__base__"] * 4).logits)


def test_another_model_called_during_generate_is_not_routed(model, llama, tokens, device):
    other = llama.load(device=device)
    seen = []

    def call_other(_, scores):
        seen.append(other(tokens).logits)
        return scores

    model.generate(tokens, adapter_names=MIXED, max_new_tokens=1, logits_processor=[call_other])
    assert torch.equal(seen[0], other(tokens).logits)


@pytest.mark.parametrize("call", ["forward", "generate"])
@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["wide", "typo", "wide", "wide"], ValueError, "'typo' is not loaded.*'narrow', 'wide'"),
        (["wide", "narrow"], ValueError, "2 names, but the batch has 4 rows"),
        ([], ValueError, "0 names"),
        (3, TypeError, "a name, or a list of one for each row"),
        (["wide", None, "wide", "wide"], TypeError, "a name, or a list of one for each row"),
    ],
)
def test_bad_names(model, tokens, call, names, error, message):
    with pytest.raises(error, match=message):
        getattr(model, call)(tokens, adapter_names=names)


def test_paths_that_would_ignore_the_names_refuse_them(model, tokens):
    with pytest.raises(TypeError, match="not to its LlamaModel"):
        model.model(tokens, adapter_names=MIXED)
    with pytest.raises(NotImplementedError, match="continuous batching"):
        model.generate_batch(tokens.tolist(), adapter_names=MIXED)


def test_threads_do_not_share_routing(model, tokens):
    choices = [MIXED, MIXED[::-1], None]
    k_proj = model.model.layers[0].self_attn.k_proj
    with k_proj.register_forward_pre_hook(lambda *_: None):  # a hook keeps the norm apart
        expected = [model(tokens, adapter_names=names).logits for names in choices]
    # Every thread stops between its q and its k until all have got there.
    barrier = threading.Barrier(len(choices), timeout=PATIENCE_SECONDS)

    def meet(*_):
        barrier.wait()

    with k_proj.register_forward_pre_hook(meet), ThreadPoolExecutor(len(choices)) as threads:
        results = list(threads.map(lambda n: model(tokens, adapter_names=n).logits, choices))
    for result, logits in zip(results, expected, strict=True):
        assert torch.equal(result, logits)


def test_a_layer_handed_to_another_thread_keeps_its_adapters_or_raises(llama):
    model, tokens = llama.load(), random_tokens()
    mlp = model.model.layers[0].mlp
    forward = mlp.forward = mlp.forward  # its own forward keeps the norm apart
    expected = model(tokens, adapter_names=MIXED).logits
    with ThreadPoolExecutor(1) as threads:
        mlp.forward = lambda x: threads.submit(copy_context().run, forward, x).result()
        assert torch.equal(model(tokens, adapter_names=MIXED).logits, expected)
        mlp.forward = lambda x: threads.submit(forward, x).result()
        with pytest.raises(RuntimeError, match=r"layers\.0\.mlp.* ran in another thread"):
            model(tokens, adapter_names=MIXED)


def test_another_thread_may_use_the_backbone_during_a_call(model, tokens):
    expected = model(tokens, adapter_names=MIXED).logits, model.model(tokens)[0]
    states = []

    def elsewhere(*_):
        with ThreadPoolExecutor(1) as threads:
            states.append(threads.submit(model.model, tokens).result()[0])

    with model.lm_head.register_forward_hook(elsewhere):
        assert torch.equal(model(tokens, adapter_names=MIXED).logits, expected[0])
    assert torch.equal(states[0], expected[1])


def during_generate(model, tokens, names, call):
    results = []

    def processor(_, scores):
        results.append(call())
        return scores

    model.generate(tokens, adapter_names=names, max_new_tokens=1, logits_processor=[processor])
    return results[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda model, tokens: model.model(tokens)[0],
        lambda model, tokens: model(tokens.repeat(2, 1)).logits,
        lambda model, tokens: model.generate(tokens[1:], max_new_tokens=4),
    ],
    ids=["backbone", "more rows", "generate"],
)
def test_calls_from_inside_generate_get_its_adapter_or_raise(model, llama, tokens, device, call):
    peft = llama.peft(device, {"wide": llama.adapters["wide"]}).get_base_model()
    inside = during_generate(model, tokens, ["wide"] * 4, lambda: call(model, tokens))
    assert_logits_close(inside, call(peft, tokens))
    with pytest.raises(RuntimeError, match="adapters are unknown"):
        during_generate(model, tokens, MIXED, lambda: call(model, tokens))


def test_an_adapter_in_use_cannot_be_unloaded(llama):
    model = llama.load()

    def unload(_, scores):
        model.unload_adapter("wide")
        return scores

    with pytest.raises(RuntimeError, match="'wide' is in use"):
        model.generate(
            random_tokens(), adapter_names=MIXED, max_new_tokens=2, logits_processor=[unload]
        )
    model.unload_adapter("wide")


def test_names_that_would_be_ignored_raise(llama):
    model, tokens = llama.load(), random_tokens(1)
    with pytest.raises(TypeError, match="no argument adapter_name; did you mean adapter_names"):
        model(tokens, adapter_name="wide")
    config = GenerationConfig(max_new_tokens=2, adapter_names=["wide"])
    with pytest.raises(ValueError, match="adapter_names is in a GenerationConfig"):
        model.generate(tokens, config)
    model.generation_config = config
    with pytest.raises(ValueError, match="adapter_names is in a GenerationConfig"):
        model.generate(tokens)
