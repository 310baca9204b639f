"""SmolLM2 in int8 answers as itself and through three LoRA adapters, all in one batch.

Further arguments go to `linfuse generate`, for example: --prompt "Who are you?" pirate
"""

import os
import runpy
import shlex
import sys
from pathlib import Path

from transformers import AutoConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = {
    name: Path(__file__).resolve().parent / "adapters" / name
    for name in ("pirate", "json", "butler")
}
PROMPTS = ("What is the capital of France?", "What do bees make?")
MAX_NEW_TOKENS = 40


def main() -> None:
    try:
        AutoConfig.from_pretrained(MODEL)
    except OSError as error:
        sys.exit(
            f"The demo's adapters were trained for {MODEL}, which could not be downloaded "
            f"(270 MB, needed once): {str(error).splitlines()[0]}"
        )

    options = [["--weights", "int8", "--max-new-tokens", str(MAX_NEW_TOKENS)]]
    options += [["--adapter", f"{name}={os.path.relpath(path)}"] for name, path in ADAPTERS.items()]
    options += [["--prompt", prompt, "__base__", *ADAPTERS] for prompt in PROMPTS]
    options += [sys.argv[1:]] if sys.argv[1:] else []
    print(f"$ linfuse generate {MODEL}", *map(shlex.join, options), sep=" \\\n    ", flush=True)
    # `python -m linfuse`, in this process, which has imported Transformers already.
    sys.argv[1:] = ["generate", MODEL, *(word for line in options for word in line)]
    runpy.run_module("linfuse", run_name="__main__")


if __name__ == "__main__":
    main()
