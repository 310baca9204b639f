"""`vllm serve` with SmolLM2 and the example adapters, through the OpenAI client, beside stock."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest
from processes import HERE, ON_GPU, serving
from safetensors.torch import load_file, save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = HERE.parents[1] / "examples" / "adapters"
NAMES = [MODEL, "pirate", "json", "butler"]
ARGUMENTS = [
    *(MODEL, f"--dtype={'float16' if ON_GPU else 'float32'}", "--enforce-eager"),
    *("--max-model-len=128", "--max-num-seqs=5", "--kv-cache-memory-bytes=200000000"),
    *("--gpu-memory-utilization=0.02", "--enable-lora", "--max-cpu-loras=8", "--lora-modules"),
    *(f"{name}={ADAPTERS / name}" for name in NAMES[1:]),
]
ROUNDING = 0.05 if ON_GPU else 1e-3


def ask(client, name):
    stream = client.chat.completions.create(
        model=name,
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        **{"temperature": 0, "max_tokens": 12, "logprobs": True, "stream": True},
    )
    choices = [choice for chunk in stream for choice in chunk.choices]
    tokens = [token for each in choices if each.logprobs for token in each.logprobs.content]
    return "".join(each.delta.content or "" for each in choices), [t.logprob for t in tokens]


def ask_all(client):
    with ThreadPoolExecutor(len(NAMES)) as threads:
        return dict(zip(NAMES, threads.map(lambda name: ask(client, name), NAMES), strict=True))


def assert_same(answer, expected):
    assert answer[0] == expected[0]
    assert answer[1] == pytest.approx(expected[1], abs=ROUNDING)


def assert_all_same(client, stock):
    for name, answer in ask_all(client).items():
        assert_same(answer, stock[name])


def load(client, name, folder):
    body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
    client.post("/load_lora_adapter", body=body, cast_to=str)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    with serving(folder, *ARGUMENTS, "--max-loras=3", LINFUSE_VLLM="") as (client, log):
        answers = ask_all(client)
    assert "linfuse, on the" not in log.read_text()
    assert len({text for text, _ in answers.values()}) == len(NAMES)
    return answers


@pytest.fixture(scope="module")
def client(stock, tmp_path_factory):
    """It has fewer slots than adapters."""
    folder, updates = tmp_path_factory.mktemp("plugin"), {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serving(folder, *ARGUMENTS, "--max-loras=2", **updates) as (client, log):
        assert "90 fused in dense; 30 fused in dense with the silu gate" in log.read_text()
        yield client


def test_the_base_and_each_adapter_stream_at_once(client, stock):
    assert_all_same(client, stock)
    assert_all_same(client, stock)  # now from the prefix cache


def test_an_adapter_is_loaded_and_replaced_while_it_serves(client, stock):
    for name in "json", "butler":
        load(client, "changing", ADAPTERS / name)
        assert_same(ask(client, "changing"), stock[name])


def test_a_nan_adapter_harms_only_its_own_requests(client, stock, tmp_path):
    folder = shutil.copytree(ADAPTERS / "pirate", tmp_path / "nan")
    tensors = load_file(folder / "adapter_model.safetensors")
    for name in [name for name in tensors if ".layers.3." in name]:
        tensors[name][0, 0] = math.nan
    save_file(tensors, folder / "adapter_model.safetensors")
    load(client, "nan", folder)

    def ask_the_bad_one():
        with suppress(openai.APIError):
            return ask(client, "nan")[0]

    with ThreadPoolExecutor(1) as thread:
        spoiled = thread.submit(ask_the_bad_one)
        assert_all_same(client, stock)
    assert spoiled.result() not in (stock[MODEL][0], stock["pirate"][0])
    assert_all_same(client, stock)


@pytest.mark.skipif(ON_GPU, reason="would need two GPUs")
def test_two_ranks_in_a_pipeline(stock, tmp_path):
    with serving(tmp_path, *ARGUMENTS, "--max-loras=3", "-pp=2") as (client, log):
        assert_all_same(client, stock)
    assert "45 fused in dense; 15 fused in dense with the silu gate" in log.read_text()
