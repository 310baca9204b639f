"""Times vLLM with and without the plugin. Run it with a Python that has linfuse[vllm].

An engine's name is WEIGHTS-LORA-BACKEND, such as int8-on-linfuse.
  WEIGHTS  bf16, int8 (by row), int4 (groups of 128), fp8 (W8A8) or fp8block (W8A8 in blocks)
  LORA     off; on, for 8 adapters of rank 16; or load, for requests that arrive over time
  BACKEND  stock; marlin (stock without Machete); dual (stock with its LoRA options for speed);
           both (those two); or linfuse, lora or all (the values of LINFUSE_VLLM)

The model has the shape of Llama-3-8B or of Qwen3-30B-A3B, whose adapters cover every expert.

The engines start side by side, and are then timed one at a time, so all must fit the GPU.
"""

import argparse
import fcntl
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from serving import workload

_SWITCHES = {"linfuse": "1", "lora": "lora", "all": "all"}
_NAME = rf"({'|'.join(workload.SCHEMES)})-(off|on|load)-(stock|marlin|dual|both|linfuse|lora|all)"

Result = dict[str, Any]


def engine_name(text: str) -> str:
    if not re.fullmatch(_NAME, text):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form {_NAME}")
    return text


def start(root: Path, model: str, name: str) -> subprocess.Popen[bytes]:
    backend = name.rpartition("-")[2]
    path = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "LINFUSE_VLLM": _SWITCHES.get(backend, "0"),
        "VLLM_DISABLED_KERNELS": "MacheteLinearKernel" if backend in ("marlin", "both") else "",
        "VLLM_LORA_ENABLE_DUAL_STREAM": str(int(backend in ("dual", "both"))),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_DISABLE_COMPILE_CACHE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, "-m", "serving.engine", str(root), model, name]
    with (root / f"{name}.log").open("w") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def measure(root: Path, model_name: str, names: list[str]) -> dict[str, Result]:
    model = workload.MODELS[model_name]
    for weights in {name.partition("-")[0] for name in names}:
        workload.write_config(root / weights, model, weights)
    adapters = {(number, workload.RANK) for number in range(workload.SLOTS)}
    if any("-load-" in name for name in names):
        adapters |= {(0, rank) for rank in workload.LOAD_RANKS}
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda each: workload.write_adapter(root, model, *each), adapters))

    with (root / "turn").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        engines = {name: start(root, model_name, name) for name in names}
        for name, engine in engines.items():
            while engine.poll() is None and not (root / f"{name}.ready").exists():
                time.sleep(0.2)
    results = {}
    for name, engine in engines.items():
        if engine.wait():
            log = (root / f"{name}.log").read_text().splitlines()
            print(f"{name} failed:", *log[-25:], sep="\n", file=sys.stderr)
        else:
            results[name] = json.loads((root / f"{name}.json").read_text())
    return results


def describe(result: Result, stock: Result | None) -> str:
    lines = [result["name"]]
    for key, value in result.items():
        if key not in ("name", "logprobs"):
            ours = value if isinstance(value, list) else [value]
            line = f"  {key:19}" + " ".join(f"{each:8.2f}" for each in ours)
            if stock is not None:
                theirs = stock[key] if isinstance(value, list) else [stock[key]]
                ratios = (b / a for a, b in zip(ours, theirs, strict=True))
                line += "   stock / this: " + " ".join(f"{each:.2f}" for each in ratios)
            lines.append(line)
    if stock is not None:
        rows = zip(result["logprobs"], stock["logprobs"], strict=True)
        gaps = [abs(a - b) for pair in rows for a, b in zip(*pair, strict=True)]
        mean = statistics.mean(gaps)
        lines.append(
            f"  log-probabilities are {mean:.3f} from stock's, and at most {max(gaps):.3f}"
        )
    return "\n".join(lines)


def main() -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("json", type=Path, help="the results, which add to those already there")
    parser.add_argument("engines", nargs="+", type=engine_name)
    parser.add_argument("--model", choices=workload.MODELS, default="8b")
    arguments = parser.parse_args()
    has_load = any("-load-" in name for name in arguments.engines)
    if has_load and not workload.MODELS[arguments.model].requests_under_load:
        parser.error(f"--model {arguments.model} has no requests under load, expected on or off")
    earlier = json.loads(arguments.json.read_text()) if arguments.json.exists() else {}
    if others := {result["model"] for result in earlier.values()} - {arguments.model}:
        parser.error(f"{arguments.json} has results of --model {min(others)}; name another file")
    with tempfile.TemporaryDirectory() as root:
        new = measure(Path(root), arguments.model, list(dict.fromkeys(arguments.engines)))
    results = earlier | {name: result | {"model": arguments.model} for name, result in new.items()}
    arguments.json.write_text(json.dumps(results))
    for name, result in new.items():
        stock = results.get(f"{name.rpartition('-')[0]}-stock")
        print(describe(result, None if name.endswith("-stock") else stock))
    return int(new.keys() != set(arguments.engines))


if __name__ == "__main__":
    sys.exit(main())
