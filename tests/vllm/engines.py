"""Runs in vLLM's environment. Starts an engine for each job, and records what it generates."""

import gc
import json
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from vllm import LLM, EngineArgs, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype


def generate(llm, job):
    adapters = {
        name: LoRARequest(name, number, path, is_3d_lora_weight=name in job.get("3d", ()))
        for number, (name, path) in enumerate(job["adapters"].items(), 1)
    }
    answers = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in job["prompts"]],
        SamplingParams(temperature=0, max_tokens=job["tokens"], ignore_eos=True, logprobs=-1),
        lora_request=[adapters.get(name) for name in job["names"]] if adapters else None,
        use_tqdm=False,
    )
    return [
        {
            "tokens": list(output.token_ids),
            "logprobs": [[step[i].logprob for i in sorted(step)] for step in output.logprobs],
        }
        for output in (answer.outputs[0] for answer in answers)
    ]


def quick_collections():
    """vLLM collects the whole heap ten times to free a GPU, which is most of an engine's time."""
    if torch.cuda.is_available():
        return nullcontext()
    return mock.patch("gc.collect", lambda generation=0, collect=gc.collect: collect(0))


def activate_dummy_adapters(worker):
    """As vLLM does to warm up, on a GPU."""
    runner = worker.model_runner
    with runner.maybe_setup_dummy_loras(runner.lora_config):
        manager = runner.lora_manager
        for number in manager.list_adapters():
            manager.pin_adapter(number)
        return len(manager.list_adapters())


def only_build(job):
    """For layers that stay stock, where vLLM may have no kernel to run."""
    config = EngineArgs(**job["options"], skip_tokenizer_init=True).create_engine_config()
    with set_current_vllm_config(config), TemporaryDirectory() as folder:
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel(backend="gloo")
        with set_default_torch_dtype(config.model_config.dtype):
            get_model_loader(config.load_config).create_model(config, config.model_config)
    return {}


def run(job):
    if job.get("only_build"):
        return only_build(job)
    llm = LLM(**job["options"], skip_tokenizer_init=True, max_logprobs=-1)
    try:
        if job.get("warm_up"):
            assert all(llm.collective_rpc(activate_dummy_adapters))
        result = {"rows": generate(llm, job)}
        if job.get("alone"):
            llm.reset_prefix_cache()
            each = zip(job["prompts"], job["names"], strict=True)
            singles = (job | {"prompts": [prompt], "names": [name]} for prompt, name in each)
            result["rows_alone"] = [generate(llm, single)[0] for single in singles]
        if target := job.get("save"):
            try:
                llm.collective_rpc("save_sharded_state", kwargs={"path": target})
            except RuntimeError as error:
                result["refusal"] = str(error)
        if level := job.get("sleep"):
            llm.sleep(level)
            llm.wake_up()
        if folder := job.get("reload"):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        if level or folder or job.get("again"):
            llm.reset_prefix_cache()
            result["later_rows"] = generate(llm, job)
        return result
    finally:
        llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    for name, job in json.loads((folder / "jobs.json").read_text()).items():
        print("=== next engine", flush=True)
        try:
            with (
                mock.patch(*job["patch"]) if "patch" in job else nullcontext(),
                quick_collections(),
            ):
                results[name] = run(job)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
        gc.collect()
        with quick_collections():
            cleanup_dist_env_and_memory()
        torch.compiler.reset()
    (folder / "results.json").write_text(json.dumps(results))
