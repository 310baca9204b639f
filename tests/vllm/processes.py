"""vLLM in processes of its own: on a GPU if there is one, and on loopback either way."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

HERE = Path(__file__).parent
ON_GPU = torch.cuda.is_available()
_START_SECONDS = 900


def environment(folder, **variables):
    own = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    own |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "LINFUSE_VLLM": "1"}
    own |= {"VLLM_CACHE_ROOT": str(folder / "cache"), "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    if not ON_GPU:
        path = [str(HERE / "cpu_shim"), os.environ.get("PYTHONPATH")]
        own |= {"PYTHONPATH": os.pathsep.join(filter(None, path)), "CUDA_VISIBLE_DEVICES": ""}
        own |= {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1"}
        own |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    return {**os.environ, **own, **variables}


def run_python(folder, *arguments, **variables):
    command = [os.environ["VLLM_PYTHON"], *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, env=environment(folder, **variables), **options)


def run_engines(folder, jobs, **variables):
    """Runs the jobs of engines.py in one process, and gives each one's result and log."""
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "PYTHONUNBUFFERED": "1", **variables}
    done = run_python(folder, HERE / "engines.py", folder, **variables)
    assert done.returncode == 0, done.stdout[-6000:]
    results = json.loads((folder / "results.json").read_text())
    logs = done.stdout.split("=== next engine\n")[1:]
    return {name: results[name] | {"log": log} for name, log in zip(jobs, logs, strict=True)}


@contextmanager
def serving(folder, *arguments, **variables):
    """`vllm serve`. Gives an OpenAI client, and the path of the log."""
    # Held throughout, or another socket could get the port while vLLM imports. vLLM can still bind
    # it, as both sockets have SO_REUSEADDR and this one never listens.
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield from _serve(folder, reservation.getsockname()[1], arguments, variables)


def _serve(folder, port, arguments, variables):
    import openai

    command = [Path(os.environ["VLLM_PYTHON"]).with_name("vllm"), "serve", *arguments]
    command += ["--host=127.0.0.1", f"--port={port}"]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    log = folder / f"{port}.log"
    with log.open("w") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        server = subprocess.Popen(command, env=environment(folder, **variables), **options)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            assert server.poll() is None, log.read_text()[-6000:]
            assert time.monotonic() < deadline, log.read_text()[-6000:]
            with suppress(openai.APIConnectionError):
                client.models.list()
                break
            time.sleep(0.5)
        yield client, log
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
