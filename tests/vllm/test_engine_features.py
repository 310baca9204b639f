"""vLLM's own features with the plugin on, and what the plugin leaves to vLLM."""

import shutil

import pytest
import torch
from cases import ALL_DENSE, GRAPHS, Case, account, base_model
from processes import ON_GPU, run_engines
from safetensors.torch import load_file, save_file
from stored_checkpoints import gptq
from tiny_models import Checkpoint, save_adapter

import linfuse

HALF = {"dtype": "float16"}


def rounded_to_int8(base, folder):
    tensors = load_file(shutil.copytree(base.folder, folder) / "model.safetensors")
    dtype = torch.half if ON_GPU else torch.float32
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = linfuse.pack(tensors[name].to(dtype), "int8").dequantize(torch.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return Checkpoint(folder, base.adapters)


def spoiled(base, folder):
    path = shutil.copytree(base.adapters["wide"], folder) / "adapter_model.safetensors"
    tensors = load_file(path)
    for factor in tensors.values():
        factor[0, 0] = torch.nan
    save_file(tensors, path)
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("features")


@pytest.fixture(scope="module")
def base(root):
    return base_model(root / "llama")


@pytest.fixture(scope="module")
def other_weights(root, base):
    torch.manual_seed(5)
    return Case.quantised(base, root / "other", gptq(4, 64))


@pytest.fixture(scope="module")
def cases(root, base, other_weights):
    targets = ["q_proj", "down_proj", "embed_tokens", "lm_head"]
    ends = save_adapter(base.folder, root / "ends", r=4, target_modules=targets)
    with_ends = Checkpoint(base.folder, base.adapters | {"narrow": ends})
    # From NaN logits, vLLM samples past a vocabulary that is smaller than one block of its kernel.
    large = base_model(root / "large", vocab_size=2048)
    with_nan = Checkpoint(large.folder, large.adapters | {"wide": spoiled(large, root / "nan")})
    drafts = {"model": base.folder, "method": "draft_model", "num_speculative_tokens": 2}
    int8 = rounded_to_int8(base, root / "int8")
    cases = {
        "chunks": Case.dense(base, max_num_batched_tokens=16, max_loras=1),
        "ends": Case.dense(with_ends, enable_lora_embedding_modules=True),
        "drafts": Case.dense(base, speculative_config=drafts),
        "rounding": Case(base, int8, {"quantization": "linfuse"}),
        "some-targets": Case.dense(base, lora_target_modules=["q_proj", "v_proj", "up_proj"]),
        "sharded": Case.dense(base, fully_sharded_loras=True),
        "nan": Case(with_nan, large, {"num_gpu_blocks_override": 12}, {"again": True}, "wide"),
        "lora-off": Case.dense(base, enable_lora=False),
        "reload": Case.quantised(base, root / "reload", gptq(4, 64), **HALF),
        "reload-lora-off": Case.quantised(
            base, root / "off", gptq(4, 64), enable_lora=False, **HALF
        ),
    }
    # As if Transformers' Llama were one of the models with kernels of their own.
    special = {"patch": ["linfuse.integrations.vllm._policy._SPECIAL_MODELS", "vllm."]}
    cases["unrounded"] = Case(base, base, {"quantization": "linfuse"}, special)
    cases["rounding"].extras = {"save": root / "saved"}
    narrow = Checkpoint(base.folder, dict.fromkeys(base.adapters, base.adapters["narrow"]))
    cases["some-targets"].served = cases["some-targets"].exact = narrow
    for name in "reload", "reload-lora-off":
        cases[name].extras = {"reload": other_weights.served.folder}
        if ON_GPU:
            cases[name].options |= GRAPHS
    if ON_GPU:
        cases["reload"].options["enable_sleep_mode"] = True
        cases["reload"].extras["sleep"] = 2
    return cases


@pytest.fixture(scope="module")
def results(cases, tmp_path_factory):
    jobs = {name: case.job() for name, case in cases.items()}
    return run_engines(tmp_path_factory.mktemp("engines"), jobs)


@pytest.mark.parametrize("name", ["chunks", "ends", "drafts", "some-targets"])
def test_it_is_fused_and_right(cases, results, name):
    assert account(results[name]) == ALL_DENSE
    cases[name].check(results[name])


def test_a_nan_adapter_harms_no_other_row_then_or_later(cases, results):
    for rows in "rows", "later_rows":
        cases["nan"].check(results["nan"], rows=rows)
        assert torch.tensor(results["nan"][rows][0]["logprobs"][0]).isnan().all()


def test_quantization_linfuse_rounds_to_int8(cases, results):
    assert account(results["rounding"]) == ALL_DENSE.replace("dense", "int8")
    cases["rounding"].check(results["rounding"])


def test_packed_weights_are_not_saved(results, root):
    assert "a layout that is never stored" in results["rounding"]["refusal"]
    assert not (root / "saved").exists()


@pytest.mark.parametrize("name", ["reload", "reload-lora-off"])
def test_a_reload_reaches_the_packed_weights(cases, results, other_weights, name):
    assert account(results[name]) == ALL_DENSE.replace("dense", "int4")
    cases[name].check(results[name], 0.03)
    cases[name].check(results[name], 0.03, "later_rows", other_weights.exact)


def test_a_reload_reaches_rounded_weights_where_only_adapters_are_asked_for(base, tmp_path):
    other = base_model(tmp_path / "other", initializer_range=0.1)
    options = {"quantization": "linfuse", "enable_lora": False}
    case = Case(base, rounded_to_int8(base, tmp_path / "int8"), options, {"reload": other.folder})
    result = run_engines(tmp_path, {"rounding": case.job()}, LINFUSE_VLLM="lora")["rounding"]
    case.check(result, rows="later_rows", exact=rounded_to_int8(other, tmp_path / "other-int8"))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("sharded", "fully sharded adapters"),
        ("lora-off", "dense, with no adapters to fuse"),
        ("unrounded", "a model that may read their weights itself"),
    ],
)
def test_it_stays_on_stock_layers(cases, results, name, reason):
    assert account(results[name]) == f"8 stock ({reason})"
    cases[name].check(results[name])
