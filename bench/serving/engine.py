"""One vLLM engine in this process, which `serving_speed.py` starts and gives its turn."""

import fcntl
import json
import os
import statistics
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.sampling_params import RequestOutputKind
from vllm.v1.sample.ops import topk_topp_triton

from serving import workload
from serving.workload import LOAD_ADAPTERS, LOAD_RANKS, RANK, SLOTS

_REPEATS = 2
_ARRIVALS_A_SECOND = 40
# Fewer than 32, so that a CUDA graph has to pad them.
_CHECKED_ROWS = 27


class Engine:
    def __init__(self, root: Path, model_name: str, name: str) -> None:
        weights, self.lora, backend = name.split("-")
        self.model = model = workload.MODELS[model_name]

        @register_model_loader("seeded")
        class Seeded(DummyModelLoader):  # type: ignore[misc]
            def load_weights(self, module: torch.nn.Module, model_config: Any) -> None:
                for key, parameter in module.named_parameters():
                    workload.seed_parameter(key, parameter.data, weights)

        # Greedy requests never use this kernel, and vLLM's warm-up would compile it.
        topk_topp_triton.is_supported = lambda vocabulary: False
        options: dict[str, Any] = {}
        folders = [workload.adapter_folder(root, number, RANK) for number in range(SLOTS)]
        if self.lora != "off":
            options = {"enable_lora": True, "max_loras": SLOTS, "max_lora_rank": RANK}
            options["specialize_active_lora"] = backend in ("dual", "both")
        if self.lora == "load":
            options |= {"max_lora_rank": max(LOAD_RANKS), "max_cpu_loras": LOAD_ADAPTERS}
            folders = [workload.adapter_folder(root, 0, rank) for rank in LOAD_RANKS]
            folders *= LOAD_ADAPTERS // len(LOAD_RANKS)
        if torch.cuda.is_available():
            sizes = (1, 2, 4, 8, 16, 32, 64, 128) if self.lora == "load" else model.batches
            options["compilation_config"] = {"cudagraph_capture_sizes": list(sizes)}
        else:
            options["enforce_eager"] = True
        self.llm = LLM(
            str(root / weights),
            load_format="seeded",
            skip_tokenizer_init=True,
            max_model_len=2560 if self.lora == "load" else 512,
            max_num_seqs=max(model.batches),
            max_num_batched_tokens=64 * model.prompt,
            enable_prefix_caching=False,
            gpu_memory_utilization=0.05,
            kv_cache_memory_bytes=model.kv_cache_mib * (4 if self.lora == "load" else 1) << 20,
            **options,
        )
        self.core = self.llm.llm_engine
        self.adapters = [LoRARequest(f"a{i}", i + 1, str(each)) for i, each in enumerate(folders)]
        shape, seeded = (max(model.batches), model.prompt), torch.Generator().manual_seed(0)
        self.prompts = torch.randint(10, model.vocabulary, shape, generator=seeded).tolist()

    def add(self, prompt: list[int], tokens: int, adapter: Any) -> str:
        name = str(time.perf_counter_ns())
        settings = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, output_kind=RequestOutputKind.DELTA
        )
        self.core.add_request(name, {"prompt_token_ids": prompt}, settings, lora_request=adapter)
        return name

    def time_batch(self, batch: int, mixed: bool, steps: int) -> tuple[float, float]:
        """The ms until every request has a token, and then those of a step of the full batch."""
        names = [
            self.add(self.prompts[row], steps + 60, self.adapters[row % SLOTS] if mixed else None)
            for row in range(batch)
        ]
        begin, started = time.perf_counter(), set[str]()
        while len(started) < batch:
            started.update(each.request_id for each in self.core.step())
        prefill = time.perf_counter() - begin
        for _ in range(3):
            self.core.step()
        begin = time.perf_counter()
        sizes = {len(self.core.step()) for _ in range(steps)}
        step = (time.perf_counter() - begin) / steps
        if sizes != {batch}:
            raise RuntimeError(f"steps had {sizes} rows, expected {batch} in each")
        self.core.abort_request(names)
        while self.core.has_unfinished_requests():
            self.core.step()
        return 1e3 * prefill, 1e3 * step

    def forced_logprobs(self) -> list[list[float]]:
        rows = range(min(len(self.prompts), _CHECKED_ROWS))
        settings = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 0}
        adapters = [None, *self.adapters[:SLOTS]]
        answers = self.llm.generate(
            [{"prompt_token_ids": self.prompts[row]} for row in rows],
            [SamplingParams(**settings, allowed_token_ids=[10 + row]) for row in rows],
            lora_request=None if self.lora == "off" else [adapters[i % (SLOTS + 1)] for i in rows],
            use_tqdm=False,
        )
        return [[step[10 + i].logprob for step in answers[i].outputs[0].logprobs] for i in rows]

    def time_activation(self) -> float:
        """From vLLM's cache in host memory to a slot."""
        [manager] = self.llm.collective_rpc(
            lambda worker: worker.model_runner.lora_manager._adapter_manager
        )
        times = []
        for number in list(manager.lora_index_to_id)[:3]:
            manager.deactivate_adapter(number)
            begin = time.perf_counter()
            manager.activate_adapter(number)
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(1e3 * (time.perf_counter() - begin))
        return statistics.median(times)

    def time_load(self) -> dict[str, float]:
        waiting = deque(workload.arrivals(self.model, _ARRIVALS_A_SECOND))
        arrived: dict[str, float] = {}
        first_token: dict[str, float] = {}
        tokens, begin = 0, time.perf_counter()
        while waiting or self.core.has_unfinished_requests():
            while waiting and waiting[0].seconds <= time.perf_counter() - begin:
                request = waiting.popleft()
                name = self.add(request.prompt, self.model.steps, self.adapters[request.adapter])
                arrived[name] = begin + request.seconds
            for output in self.core.step() if self.core.has_unfinished_requests() else ():
                first_token.setdefault(output.request_id, time.perf_counter())
                tokens += len(output.outputs[0].token_ids)
        waits = [1e3 * (first_token[name] - at) for name, at in arrived.items()]
        return {
            "tokens_a_second": tokens / (time.perf_counter() - begin),
            "first_token_p99_ms": statistics.quantiles(waits, n=100, method="inclusive")[-1],
        }


def main(root: Path, model_name: str, name: str) -> None:
    begin = time.perf_counter()
    engine = Engine(root, model_name, name)
    result: dict[str, Any] = {"name": name, "start_s": time.perf_counter() - begin}
    if torch.cuda.is_available():
        result["peak_mib"] = torch.cuda.max_memory_allocated() >> 20
    result["logprobs"] = engine.forced_logprobs()
    kinds = {"on": ("mixed", "base"), "off": ("base",), "load": ()}[engine.lora]
    cases = [(kind, batch) for kind in kinds for batch in engine.model.batches]
    for kind, batch in cases:  # compiles whatever Triton has left
        engine.time_batch(batch, kind == "mixed", steps=1)
    if engine.lora == "load":
        for adapter in engine.adapters:
            engine.core.add_lora(adapter)
        engine.time_batch(max(engine.model.batches), mixed=True, steps=1)

    (root / f"{name}.ready").touch()
    with (root / "turn").open() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        for kind, batch in cases:
            steps = engine.model.steps
            runs = [engine.time_batch(batch, kind == "mixed", steps) for _ in range(_REPEATS)]
            prefill, step = map(min, zip(*runs, strict=True))
            result.setdefault(f"{kind}_step_ms", []).append(step)
            result[f"{kind}_prefill_ms"] = prefill  # of the last and largest batch
        if engine.lora == "on":
            result["activate_ms"] = engine.time_activation()
        if engine.lora == "load":
            result |= engine.time_load()
        (root / f"{name}.json").write_text(json.dumps(result))
        os._exit(0)  # a clean shutdown would run beside the next engine's turn


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:4])
