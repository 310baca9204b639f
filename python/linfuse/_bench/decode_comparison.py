"""A whole model's decode step: linfuse with and without adapters, Transformers and PEFT."""

import gc
import importlib.util
import itertools
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM

from linfuse._bench.random_model import llama_3_8b, write_adapter, write_model
from linfuse._bench.report import Row, Tables
from linfuse._bench.step_timing import Steps, time_steps
from linfuse._hf.checkpoint.skeleton import read_skeleton
from linfuse._hf.loading import load_model
from linfuse._hf.replay.generation import replay_decode_steps

ADAPTERS = 8
RANK = 16
PROMPT_TOKENS = 128
NEW_TOKENS = 64
# Of the logits' range. Rounding to bf16 in each of 32 layers moves them by a few percent.
LOGIT_TOLERANCE = 0.1

LEGEND = f"""\
ms: the median decode step after {PROMPT_TOKENS} tokens of prompt, without the choice of tokens.
replayed: as a CUDA graph. The batch's rows take {ADAPTERS} adapters of rank {RANK} in turn.
adapted_speed: linfuse's speed with adapters, over that of this line.
logit_error: the largest difference from Transformers' or PEFT's last logits, over their range.
delay_ms: the longest step while another thread keeps bringing in adapters, less the usual step.
Transformers and PEFT keep their own norms, RoPE and attention, so not all of a gap is from int8.
PEFT is left out if it is not installed."""

_PLAIN, _PEFT = "Transformers", "PEFT, mixed batch"
_BASE, _ADAPTED = "linfuse int8", "linfuse int8, adapters"
_REFERENCES = {_BASE: _PLAIN, _ADAPTED: _PEFT}
_SPARES = ("spare", "other spare")


def compare(source: str | None, rows: int, device: torch.device) -> tuple[Tables, list[Row]]:
    """The tables, and the results that are wrong. Of `source`, only the config is read."""
    if source is None:
        config = llama_3_8b()
    else:
        config = read_skeleton("bench", source, AutoModelForCausalLM).config
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    torch.manual_seed(0)
    tokens = torch.randint(config.vocab_size, (rows, PROMPT_TOKENS + NEW_TOKENS)).to(device)
    with tempfile.TemporaryDirectory(prefix="linfuse-bench-") as folder:
        contest = _Contest(Path(folder), tokens, dtype)
        stages: list[Callable[[], None]] = [lambda: contest.write(config), contest.run_transformers]
        if importlib.util.find_spec("peft") is not None:
            stages.append(contest.run_peft)
        for stage in tqdm([*stages, contest.run_linfuse], "Timing", leave=False, disable=None):
            stage()
            gc.collect()  # one model at a time is on the device

    cases = [_case_row(name, contest.steps) for name in contest.steps]
    wrong = [
        {"model": row["model"], "reason": f"logits differ by {error:.1%} of their range"}
        for row in cases
        if (error := row["logit_error"]) is not None and not error <= LOGIT_TOLERANCE
    ]
    return {"cases": cases, "loading": contest.loading}, wrong


class _Contest:
    def __init__(self, folder: Path, tokens: torch.Tensor, dtype: torch.dtype) -> None:
        self._base = folder / "base"
        self._adapters = {f"adapter{i}": folder / f"adapter{i}" for i in range(ADAPTERS)}
        self._names = list(itertools.islice(itertools.cycle(self._adapters), len(tokens)))
        self._tokens = tokens
        self._dtype = dtype
        self.steps: dict[str, Steps] = {}
        self.loading: list[Row] = []

    def write(self, config: Any) -> None:
        layers = write_model(self._base, config, self._dtype, self._tokens.device)
        for folder in self._adapters.values():
            write_adapter(folder, config, layers, RANK, self._dtype)

    def run_transformers(self) -> None:
        model = self._plain_model()
        replay_decode_steps(model)
        self.steps[_PLAIN] = self._time(model)

    def run_peft(self) -> None:
        from peft import PeftModel

        # By default it would convert the adapters to fp32, which is slower.
        options: dict[str, Any] = {"autocast_adapter_dtype": False, "torch_device": "cpu"}
        (first, first_folder), *others = self._adapters.items()
        model = PeftModel.from_pretrained(self._plain_model(), first_folder, first, **options)
        for name, folder in others:
            model.load_adapter(folder, name, **options)
        self.steps[_PEFT] = self._time(model.eval(), adapter_names=self._names)

    def run_linfuse(self) -> None:
        # The spares have one slot between them, so each use of one copies it to the device.
        used = {name: self._adapters[name] for name in self._names}
        adapters = used | dict.fromkeys(_SPARES, self._adapters[self._names[0]])
        device = self._tokens.device
        model = load_model(self._base, "int8", adapters, self._dtype, device, slots=len(used) + 1)
        self.steps[_BASE] = self._time(model)
        self.steps[_ADAPTED] = self._time(model, adapter_names=self._names)

        registry, done = model._adapter_registry, threading.Event()
        with registry.select(self._names, len(self._names)), ThreadPoolExecutor(1) as thread:
            loads = thread.submit(_load_until, done, registry)
            try:
                disturbed = self._time(model, adapter_names=self._names)
            finally:
                done.set()
        delay = max(disturbed.period_ms) - statistics.median(self.steps[_ADAPTED].period_ms)
        load_ms = loads.result()
        self.loading.append(
            {"loads": len(load_ms), "load_ms": statistics.median(load_ms), "delay_ms": delay}
        )

    def _plain_model(self) -> Any:
        model: Any = AutoModelForCausalLM.from_pretrained(self._base, dtype=self._dtype)
        return model.to(self._tokens.device)

    def _time(self, model: Any, **options: Any) -> Steps:
        return time_steps(model, self._tokens, PROMPT_TOKENS, **options)


def _load_until(done: threading.Event, registry: Any) -> list[float]:
    times_ms: list[float] = []
    while not (times_ms and done.is_set()):
        start = time.perf_counter()
        with registry.select([_SPARES[(len(times_ms) + 1) % 2]], 1):
            times_ms.append(1e3 * (time.perf_counter() - start))
    return times_ms


def _case_row(name: str, steps: dict[str, Steps]) -> Row:
    times, error = steps[name].forward_ms, None
    if reference := steps.get(_REFERENCES.get(name, "")):
        actual, expected = steps[name].last_logits, reference.last_logits
        error = float((actual - expected).abs().max() / (expected.max() - expected.min()))
    return {
        "model": name,
        "tokens": len(steps[name].last_logits),
        "replayed": steps[name].replayed,
        "ms": statistics.median(times),
        "lowest_ms": min(times),
        "highest_ms": max(times),
        "adapted_speed": statistics.median(times) / statistics.median(steps[_ADAPTED].forward_ms),
        "logit_error": error,
    }
