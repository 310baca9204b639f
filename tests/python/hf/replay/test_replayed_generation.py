"""`generate` with a replayed decode step scores every token as it does eagerly."""

import cProfile
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from adapter_kinds import BASE, Kinds
from family_models import tiny_model
from recorders import REPLAYS, TOKENS, Counted, assert_same, check, scored
from tiny_models import (
    FAMILIES,
    MIXED,
    VOCABULARY,
    Checkpoint,
    assert_logits_close,
    base_model,
    left_padded_batch,
    random_tokens,
    save_adapter,
    save_model,
)
from trained import trained
from transformers import DynamicCache, MaxLengthCriteria

from linfuse._hf import families
from linfuse._hf.replay import decode_step, generation, static_cache

WITH_EXPERTS = ("glm4_moe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe")


@pytest.fixture
def recorder(monkeypatch):
    return Counted(monkeypatch)


@pytest.fixture
def model(llama, device):
    return llama.load(device=device)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_peft(tiny, family, device, recorder):
    model = tiny[family].load(device=device)
    assert_same(scored(model), scored(tiny[family].peft(device)))
    assert (recorder.records, recorder.replays, recorder.open) == (1, REPLAYS, 0)


def test_added_tokens_trained_norms_and_biases(tiny, tmp_path, device, recorder):
    folder = tiny["qwen2"].folder
    for name, added, fields in [
        ("wide", 3, {"modules_to_save": ["norm", "o_proj"], "trainable_token_indices": [5, 102]}),
        ("narrow", -1, {"bias": "all", "modules_to_save": ["lm_head"]}),
    ]:
        base = base_model(folder)
        base.resize_token_embeddings(VOCABULARY + added, mean_resizing=False)
        trained(base, tmp_path / name, **fields)
    model = tiny["qwen2"].load(
        adapters={n: tmp_path / n for n in ("wide", "narrow")}, device=device
    )
    batch = left_padded_batch(device)
    batch["input_ids"].clamp_(max=VOCABULARY - 2)
    eager, replayed = scored(model, batch=batch, disable_compile=True), scored(model, batch=batch)
    assert torch.equal(replayed[1].isneginf(), eager[1].isneginf())
    assert_same(*((tokens, scores.nan_to_num(neginf=0)) for tokens, scores in (replayed, eager)))
    assert (recorder.records, recorder.replays) == (1, REPLAYS)


def test_the_active_adapter(model, recorder):
    expected = scored(model, "wide", disable_compile=True)
    model.set_adapter("wide")
    assert_same(scored(model, None), expected)
    assert (recorder.records, recorder.replays) == (1, REPLAYS)


def test_every_replayed_family_is_tested():
    replayed = {name for name, each in families.FAMILIES.items() if each.replays}
    assert replayed == {*FAMILIES, *WITH_EXPERTS}


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_experts_and_routers_follow_each_new_token(tmp_path, family, device, recorder):
    tiny_model(family).save_pretrained(base := tmp_path / "base")
    adapters = {
        name: save_adapter(base, tmp_path / name, r=rank, target_modules="all-linear")
        for name, rank in [("wide", 8), ("narrow", 3)]
    }
    check(Checkpoint(base, adapters).load(weights="int8", device=device))
    assert (recorder.records, recorder.replays) == (1, REPLAYS)


def test_experts_that_are_left_to_transformers_stay_eager(tmp_path, device, recorder):
    tiny_model("mixtral", hidden_act="relu2").save_pretrained(tmp_path)
    check(Checkpoint(tmp_path, {}).load(device=device), None)
    assert recorder.records == 0


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
        {"guidance_scale": 1.5},
        {"prefill_chunk_size": 4},
        {"cache_implementation": "static"},
        {"max_new_tokens": None, "max_length": 7 + TOKENS},
    ],
    ids=str,
)
def test_decoding_methods(model, recorder, options):
    check(model, **options)
    assert (recorder.records, recorder.replays) == (1, REPLAYS)


def test_kinds_of_prompt(tiny, recorder, device):
    model, batch = tiny["gpt2"].load(device=device), left_padded_batch(device)
    check(model, None, {"input_ids": random_tokens(4, 1, device)})
    check(model, MIXED, {"inputs_embeds": model.get_input_embeddings()(batch["input_ids"])})
    with torch.inference_mode():
        check(model, MIXED, {**batch, "token_type_ids": batch["input_ids"]})
    assert recorder.replays == 3 * REPLAYS


def test_adapters_on_the_ends(llama, tmp_path, device, recorder):
    kinds = Kinds(llama, "llama", tmp_path)
    model = kinds.load("plain", "dora_ends", "saved_ends", device=device)
    check(model, ["saved_ends", BASE, "dora_ends", "plain"])
    assert recorder.replays == REPLAYS


@pytest.mark.parametrize(("family", "beams"), [("llama", 1), ("mistral", 2)])
def test_a_full_cache_grows(tiny, family, beams, device, recorder, monkeypatch):
    monkeypatch.setattr(decode_step, "MOST_REPLAYS", 4)
    monkeypatch.setattr(static_cache, "_LENGTH_STEP", 1)
    batch = {name: each[:, 5:] for name, each in left_padded_batch(device).items()}
    check(tiny[family].load(device=device), MIXED, batch, max_new_tokens=9, num_beams=beams)
    assert (recorder.records, recorder.replays, recorder.open) == (2, 7, 0)


def test_a_stopping_criterion_may_outrun_max_new_tokens(model, recorder, monkeypatch):
    monkeypatch.setattr(static_cache, "_LENGTH_STEP", 1)
    check(model, stopping_criteria=[MaxLengthCriteria(7 + TOKENS + 3)])
    assert recorder.replays == REPLAYS


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_returned_cache_continues_the_text(tiny, family, device, recorder):
    model, prompt = tiny[family].load(device=device), random_tokens(device=device)
    options = {"adapter_names": MIXED, "eos_token_id": None, "return_dict_in_generate": True}
    options["output_logits"] = True
    whole = model.generate(prompt, **options, max_new_tokens=2 * TOKENS, disable_compile=True)
    first = model.generate(prompt, **options, max_new_tokens=TOKENS)
    cache = {name: each for name, each in first.items() if isinstance(each, DynamicCache)}
    second = model.generate(first.sequences, **options, **cache, max_new_tokens=TOKENS)
    assert_logits_close(torch.stack(first.logits + second.logits), torch.stack(whole.logits))
    assert recorder.records == 2


def test_a_short_call_is_not_worth_a_capture(model, recorder, monkeypatch):
    monkeypatch.setattr(decode_step, "FEWEST_REPLAYS", REPLAYS)
    scored(model, max_new_tokens=TOKENS - 1)
    assert recorder.records == 0
    scored(model)
    assert recorder.records == 1


def test_what_runs_eagerly(model, recorder, device, tmp_path):
    batch = {**left_padded_batch(device), "adapter_names": MIXED, "max_new_tokens": TOKENS}
    expected = model.generate(**batch, disable_compile=True)
    assert torch.equal(model.generate(**batch, use_cache=False), expected)
    states = model.generate(**batch, return_dict_in_generate=True, output_hidden_states=True)
    assert [len(step) for step in states.hidden_states] == [3] * TOKENS
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    base = Checkpoint(save_model(tmp_path, "llama", rope_parameters=rope), {})
    scored(base.load(device=device), None)
    assert recorder.records == 0
    check(model)  # with the hooks that collected the states
    assert recorder.records == 1


def test_prompt_lookup(model, recorder, device):
    prompt = random_tokens(1, 4, device).repeat(1, 3)
    options = {"max_new_tokens": 12, "eos_token_id": None, "adapter_names": ["wide"]}
    expected = model.generate(prompt, **options, disable_compile=True)
    assert torch.equal(model.generate(prompt, **options, prompt_lookup_num_tokens=2), expected)


def test_a_profiler_sees_every_step(model, recorder):
    with cProfile.Profile() as profile:
        scored(model)
    calls = {entry.code: entry.callcount for entry in profile.getstats()}
    assert calls[decode_step.DecodeSteps.run.__code__] == TOKENS


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gpt_neox", {"num_key_value_heads": 2}),
        ("llama", {"sliding_window": 4}),
        ("llama", {"attention_chunk_size": 4}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    ],
    ids=str,
)
def test_unusual_config_fields(tmp_path, device, recorder, family, fields):
    model = Checkpoint(save_model(tmp_path, family, **fields), {}).load(device=device)
    check(model, None, {"input_ids": random_tokens(device=device)})
    assert recorder.records == (family != "qwen2")


def test_a_step_that_cannot_be_captured_runs_eagerly(model, monkeypatch):
    @contextmanager
    def failing(step):
        step()
        raise RuntimeError("the cause")
        yield

    monkeypatch.setattr(generation, "recorder_for", lambda _: failing)
    with pytest.warns(RuntimeWarning, match="runs eagerly: the cause") as warned:
        check(model, max_new_tokens=12)
    assert len(warned) == 1


def test_a_call_goes_on_if_another_thread_breaks_its_capture(llama, gpu, monkeypatch):
    model = llama.load(device=gpu)
    recorder = generation.recorder_for(model.device)

    def disturbed(step):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(torch.cuda.synchronize)
        return step()

    monkeypatch.setattr(
        generation, "recorder_for", lambda _: lambda step: recorder(lambda: disturbed(step))
    )
    with pytest.warns(RuntimeWarning, match="runs eagerly"):
        check(model, max_new_tokens=12, do_sample=True)


def test_an_interrupted_call_closes_its_graph(model, recorder):
    def interrupt(_):
        if recorder.replays:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        scored(model, each_step=interrupt)
    assert (recorder.records, recorder.open) == (1, 0)
    check(model)


def test_replaced_weights_are_freed(llama, device, recorder):
    model, old = llama.load(weights="int8", device=device), []
    for _ in range(2):
        scored(model)
        old.append(weakref.ref(model.model.layers[0].mlp.down_proj.weight))
        model.load_state_dict(model.state_dict())
    assert [each() for each in old] == [None, None]
    assert recorder.records == 2


def test_the_collector_is_left_as_it_was(model, recorder):
    scored(model)
    assert gc.isenabled()
    gc.disable()
    try:
        scored(model)
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_threads_generate_in_step_with_graphs_of_their_own(llama, gpu, recorder):
    model, choices = llama.load(device=gpu), [MIXED, MIXED[::-1], None]
    options = {"do_sample": True, "top_k": 1}
    expected = [scored(model, names, **options, disable_compile=True) for names in choices]
    barrier = threading.Barrier(len(choices), timeout=60)

    def work(names):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = scored(model, names, each_step=lambda _: barrier.wait(), **options)
            return [each.cpu() for each in results]

    with ThreadPoolExecutor(len(choices)) as threads:
        for actual, alone in zip(threads.map(work, choices), expected, strict=True):
            assert_same(actual, [each.cpu() for each in alone])
    assert recorder.replays == len(choices) * REPLAYS


def test_calls_leave_no_memory_behind(llama, gpu, recorder):
    gc.collect()  # or earlier tests' tensors may go meanwhile
    model, used = llama.load(device=gpu), []
    for _ in range(6):
        scored(model)
        used.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert used[1:] == used[1:2] * 5
    assert recorder.records == 6
