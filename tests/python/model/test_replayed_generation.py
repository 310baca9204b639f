"""`generate` with a replayed decode step scores every token as it does eagerly."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from adapter_kinds import BASE, Kinds
from recorders import Counted
from tiny_models import (
    FAMILIES,
    MIXED,
    Checkpoint,
    assert_logits_close,
    left_padded_batch,
    random_tokens,
    save_model,
)
from transformers import DynamicCache, MaxLengthCriteria

from linfuse.model import decode_step, generation
from linfuse.model.capture_gate import CaptureGate

TOKENS = 4
# The prompt gives the first token, and the recording the second.
FIRST_REPLAYS = TOKENS - 2
PATIENCE_SECONDS = 60


@pytest.fixture
def recorder(device, monkeypatch):
    recorder = Counted(device)
    monkeypatch.setattr(generation, "recorder_for", lambda _: recorder)
    return recorder


@pytest.fixture
def model(llama, device):
    return llama.load(device=device)


@pytest.fixture(scope="module")
def kinds(llama, tmp_path_factory):
    return Kinds(llama, "llama", tmp_path_factory.mktemp("kinds"))


def scored(model, names=MIXED, batch=None, each_step=lambda: None, **options):
    """The tokens, and each step's scores."""
    steps = []

    def keep(_, scores):
        each_step()
        steps.append(scores.clone())
        return scores

    torch.manual_seed(3)
    tokens = model.generate(
        **(batch or left_padded_batch(model.device)),
        **{"max_new_tokens": TOKENS, "eos_token_id": None, **options},
        adapter_names=names,
        logits_processor=[keep],
    )
    return tokens, torch.stack(steps)


def assert_same(actual, expected):
    assert torch.equal(actual[0], expected[0])
    assert_logits_close(actual[1], expected[1])


def check(model, names=MIXED, batch=None, **options):
    expected = scored(model, names, batch, **{**options, "disable_compile": True})
    assert_same(scored(model, names, batch, **options), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_peft(tiny, family, device, recorder):
    model = tiny[family].load(device=device)
    assert_same(scored(model), scored(tiny[family].peft(device)))
    assert (recorder.records, recorder.replays) == (1, FIRST_REPLAYS)


def test_every_replayed_family_is_tested():
    assert set(generation._MODEL_TYPES) == set(FAMILIES)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
        {"guidance_scale": 1.5},
        {"prefill_chunk_size": 3},
        {"cache_implementation": "static"},
    ],
    ids=str,
)
def test_decoding_methods(model, recorder, options):
    check(model, **options)
    assert recorder.records == 1
    assert recorder.replays >= FIRST_REPLAYS


def test_other_prompts_and_names_reuse_the_graph(model, recorder, device):
    first = scored(model)
    check(model, ["narrow", "narrow", BASE, "wide"], {"input_ids": random_tokens(4, 12, device)})
    check(model, MIXED[::-1], {"input_ids": random_tokens(4, 1, device)})
    embeddings = model.get_input_embeddings()(random_tokens(device=device))
    check(model, MIXED, {"inputs_embeds": embeddings})
    assert torch.equal(scored(model)[1], first[1])
    assert recorder.records == 1


def test_adapters_loaded_later_reuse_the_graph(llama, kinds, device, recorder):
    model = llama.load(weights="int8", slots=2, device=device)
    check(model, ["narrow"] * 4)
    for kind in "dora", "rslora", "plain":
        model.load_adapter(kind, kinds.folder(kind))
        check(model, [kind, "wide", BASE, kind])
    assert recorder.records == 1


def test_the_base_and_the_ends_have_graphs_of_their_own(kinds, device, recorder):
    model = kinds.load("plain", "dora_ends", "saved_ends", device=device)
    for _ in range(2):
        check(model, None)
        check(model, [BASE] * 4)
        check(model, ["plain"] * 4)
        check(model, ["saved_ends", BASE, "dora_ends", "plain"])
        assert recorder.records == 3


def test_a_call_may_fill_the_cache(llama, device, recorder):
    model = llama.load(device=device)
    for records, length in enumerate([128 - TOKENS + 1, 128 - TOKENS + 2], 1):
        check(model, ["wide"], {"input_ids": random_tokens(1, length, device)})
        assert recorder.records == records


def test_a_nan_does_not_outlive_its_call(model, recorder, device):
    nans = torch.full((4, 20, model.config.hidden_size), torch.nan, device=device)
    assert scored(model, batch={"inputs_embeds": nans})[1].isnan().all()
    check(model)
    assert recorder.records == 1


def test_what_changes_between_calls_is_not_frozen(llama, device, recorder):
    model = llama.load(weights="int8", device=device)
    with torch.inference_mode():
        check(model)
    before = scored(model)
    state = {k: 2 * v if "scales" in k else v for k, v in model.state_dict().items()}
    model.load_state_dict(state)
    assert not torch.allclose(scored(model)[1], before[1])
    check(model)
    model.set_attn_implementation("eager")
    check(model)
    assert recorder.records == 4


def test_another_argument_is_recorded_anew(tiny, device, recorder):
    model, batch = tiny["gpt2"].load(device=device), left_padded_batch(device)
    check(model)
    check(model, batch={**batch, "token_type_ids": batch["input_ids"]})
    assert recorder.records == 2


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_what_runs_eagerly(model, recorder, device, tmp_path):
    batch = {**left_padded_batch(device), "adapter_names": MIXED, "max_new_tokens": TOKENS}
    expected = model.generate(**batch, disable_compile=True)
    for options in (
        {"cache_implementation": "dynamic"},
        {"use_cache": False},
        {"custom_generate": type(model)._sample},
        {"past_key_values": DynamicCache()},
    ):
        assert torch.equal(model.generate(**batch, **options), expected)
    assert torch.equal(model.generate(**batch, return_dict_in_generate=True).sequences, expected)
    model.generate(random_tokens(1, device=device), max_new_tokens=3, prompt_lookup_num_tokens=2)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    base = Checkpoint(save_model(tmp_path, "llama", rope_parameters=rope), {})
    scored(base.load(device=device), None)
    assert recorder.records == 0


def test_a_stopping_criterion_may_outrun_max_new_tokens(model, recorder, device):
    batch = {"input_ids": random_tokens(1, 120, device)}
    tokens, _ = scored(model, None, batch, stopping_criteria=[MaxLengthCriteria(132)])
    assert (tokens.shape, recorder.records) == ((1, 132), 0)


@pytest.mark.parametrize(
    ("family", "fields", "records"),
    [
        ("gpt_neox", {"num_key_value_heads": 2}, 1),
        ("llama", {"sliding_window": 4}, 0),
        ("llama", {"attention_chunk_size": 4}, 0),
    ],
    ids=str,
)
def test_config_fields_that_the_family_ignores(tmp_path, device, recorder, family, fields, records):
    check(Checkpoint(save_model(tmp_path, family, **fields), {}).load(device=device), None)
    assert recorder.records == records


def test_caches_keep_to_an_eighth_of_the_memory(model, recorder, device):
    def run(rows):
        check(model, None, {"input_ids": random_tokens(rows, device=device)})
        return recorder.records

    one_row = 2 * 2 * 2 * 128 * 12 * 4  # keys and values, layers, heads, tokens, head size, fp32
    recorder.memory = 8 * 4 * one_row
    assert run(5) == 0
    assert [run(rows) for rows in (1, 2, 1, 3, 1, 2)] == [1, 2, 2, 3, 3, 4]


def test_a_step_that_cannot_be_captured_runs_eagerly(model, recorder):
    tries = []
    recorder.record = lambda step: (tries.append(step), (step(), None))[1]
    check(model)
    assert len(tries) == 1


def test_an_interrupted_call_leaves_its_graph_usable(model, recorder):
    recorder.wait = mock.Mock(wraps=recorder.wait)

    def interrupt():
        if recorder.replays:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        scored(model, each_step=interrupt)
    assert recorder.wait.call_count == 1
    check(model)
    assert recorder.records == 1


def test_dropping_the_model_frees_its_steps(llama, device, recorder):
    model = llama.load(device=device)
    scored(model)
    [(_, step)] = model._idle_steps._steps
    alive, step = weakref.ref(step), None
    del model
    assert alive() is None


def test_threads_generate_in_step_with_graphs_of_their_own(model, recorder, device, monkeypatch):
    monkeypatch.setattr(decode_step.GATE, "_patience_seconds", PATIENCE_SECONDS)
    choices = [MIXED, MIXED[::-1]]
    options = {"do_sample": True, "top_k": 1}
    expected = [scored(model, names, **options, disable_compile=True) for names in choices]
    barrier = threading.Barrier(len(choices), timeout=PATIENCE_SECONDS)

    def work(names, meetings):
        steps = iter(range(TOKENS))

        def meet():
            if next(steps) < meetings:
                barrier.wait()

        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return [each.cpu() for each in scored(model, names, each_step=meet, **options)]

    # While they record, one that waited for the other would never pause.
    for meetings in 1, TOKENS:
        with ThreadPoolExecutor(len(choices)) as threads:
            results = list(threads.map(work, choices, [meetings] * len(choices)))
        for actual, alone in zip(results, expected, strict=True):
            assert_same(actual, [each.cpu() for each in alone])
        assert recorder.records == 2


def test_a_thread_that_never_pauses_only_prevents_the_recording(model, recorder, monkeypatch):
    monkeypatch.setattr(decode_step.GATE, "_patience_seconds", 0.01)
    with decode_step.GATE.generating(), ThreadPoolExecutor(1) as thread:
        thread.submit(check, model).result(PATIENCE_SECONDS)
    assert recorder.records == 0
    check(model)
    assert recorder.records == 1


def test_a_call_that_found_a_thread_busy_tries_again_later(model, recorder, monkeypatch):
    answers = iter([False, False, True])
    monkeypatch.setattr(decode_step.GATE, "alone", lambda: nullcontext(next(answers)))
    monkeypatch.setattr(decode_step, "_FIRST_RETRY_STEPS", 2)
    check(model, max_new_tokens=10)
    assert (recorder.records, recorder.replays) == (1, 2)  # tries at steps 0, 2 and 6, of 9


def test_no_thread_moves_during_a_capture():
    gate, moving, seen = CaptureGate(PATIENCE_SECONDS), set(), []

    def work(name):
        with gate.generating():
            for _ in range(20):
                with gate.generating():  # as an assistant model's call is
                    moving.add(name)
                    threading.Event().wait(0.001)
                    moving.remove(name)
                gate.pause()
                with gate.alone() as alone:
                    threading.Event().wait(0.001)
                    seen.append((alone, len(moving)))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    assert seen == [(True, 0)] * 60
