"""Answer prompts in one batch, each with its own LoRA adapter, and report tokens per second."""

from __future__ import annotations

import argparse
import sys
import textwrap
import time
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from linfuse import _native
from linfuse._cli.argument_types import DTYPES, dtype_name, positive_integer
from linfuse._cli.format_options import add_format_options, format_options
from linfuse._formats import FORMATS
from linfuse.weight import Weight

_BASE_NAME = "__base__"


@dataclass(frozen=True)
class _Row:
    prompt: str
    adapter: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face Hub name, or a folder")
    parser.add_argument(
        "-p",
        "--prompt",
        action="append",
        nargs="+",
        required=True,
        metavar=("TEXT", "ADAPTER"),
        help=f"a prompt, answered once by each adapter named after it; {_BASE_NAME} or no name "
        "is the base model; may be repeated",
    )
    parser.add_argument(
        "-a",
        "--adapter",
        action="append",
        default=[],
        type=_named_folder,
        metavar="NAME=FOLDER",
        help="a PEFT LoRA folder to load; may be repeated",
    )
    parser.add_argument(
        "--weights",
        choices=list(FORMATS),
        help="quantise a dense checkpoint while loading it (default: as in the checkpoint)",
    )
    add_format_options(parser)
    parser.add_argument(
        "--dtype",
        type=dtype_name,
        choices=DTYPES,
        help="the type of activations (default: fp32 on a CPU, the checkpoint's on a GPU)",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument(
        "--max-new-tokens",
        type=positive_integer,
        default=64,
        metavar="N",
        help="the longest answer (default: %(default)s)",
    )
    parser.add_argument("--raw", action="store_true", help="skip the model's chat template")


def run(args: argparse.Namespace) -> int:
    adapters = _adapter_folders(args.adapter)
    rows = _rows(args.prompt, adapters)

    # Transformers takes seconds to import, which --help doesn't need.
    import transformers

    from linfuse._hf import load_model

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    device = args.device or _native.default_device()
    dtype = DTYPES.get(args.dtype, torch.float32 if device.startswith("cpu") else None)
    options = format_options(args)
    model = load_model(
        args.model, args.weights, adapters, dtype, device, slots=len(adapters) or 1, **options
    )
    if not model.can_generate() or (
        model.config.is_encoder_decoder and model.main_input_name != "input_ids"
    ):
        raise ValueError(f"{args.model} is a {type(model).__name__}, which makes no text from text")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        model.name_or_path,
        padding_side="right" if model.config.is_encoder_decoder else "left",
        trust_remote_code=False,
    )
    batch = _encode(tokenizer, [row.prompt for row in rows], args.raw).to(model.device)
    _check_length(model, batch["input_ids"].shape[1], args.max_new_tokens)

    answers, seconds = _generate(model, batch, rows, args.max_new_tokens, tokenizer.pad_token_id)
    _print_answers(rows, tokenizer.batch_decode(answers, skip_special_tokens=True))
    tokens = sum(map(len, answers))
    print(
        f"{tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s "
        f"(batch of {len(rows)}, {_formats(model)} weights, "
        f"{str(model.dtype).removeprefix('torch.')}, {model.device})"
    )
    return 0


def _named_folder(text: str) -> tuple[str, str]:
    name, _, folder = text.partition("=")
    if not name or not folder:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected NAME=FOLDER")
    return name, folder


def _adapter_folders(named_folders: list[tuple[str, str]]) -> dict[str, str]:
    folders: dict[str, str] = {}
    for name, folder in named_folders:
        if name in folders:
            raise ValueError(f"--adapter {name} is given twice")
        folders[name] = folder
    return folders


def _rows(prompts: list[list[str]], adapters: dict[str, str]) -> list[_Row]:
    rows = [_Row(text, name) for text, *names in prompts for name in names or [_BASE_NAME]]
    for row in rows:
        if not row.prompt:
            raise ValueError("--prompt is empty")
        if row.adapter != _BASE_NAME and row.adapter not in adapters:
            raise ValueError(
                f"--prompt names the adapter {row.adapter!r}, expected one of "
                f"{[_BASE_NAME, *adapters]}; a prompt of several words needs quotes"
            )
    used = {row.adapter for row in rows}
    if unused := [name for name in adapters if name not in used]:
        raise ValueError(
            f"no prompt uses the adapter {unused[0]!r}; name it as in --prompt TEXT {unused[0]}"
        )
    return rows


def _encode(tokenizer: Any, prompts: list[str], raw: bool) -> Any:
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    as_chat = tokenizer.chat_template is not None and not raw
    if as_chat:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    batch = tokenizer(
        prompts,
        add_special_tokens=not as_chat,
        padding=True,
        return_tensors="pt",
        return_token_type_ids=False,
    )
    if not batch["attention_mask"].any(dim=1).all():
        raise ValueError(f"a prompt has no tokens; does {tokenizer.name_or_path} hold a tokenizer?")
    return batch


def _check_length(model: Any, prompt_tokens: int, new_tokens: int) -> None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    lengths = prompt_tokens, new_tokens
    if limit is not None and (max if model.config.is_encoder_decoder else sum)(lengths) > limit:
        raise ValueError(
            f"a prompt of {prompt_tokens} tokens and --max-new-tokens {new_tokens} exceed the "
            f"model's {limit} positions"
        )


def _generate(
    model: Any, batch: Any, rows: list[_Row], max_new_tokens: int, pad_token: int
) -> tuple[list[list[int]], float]:
    """Each row's greedy answer without padding, and the seconds taken, prompt included."""
    progress = tqdm(total=max_new_tokens, desc="Generating", leave=False, disable=None)

    def count_step(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        progress.update()
        return scores

    with progress, torch.inference_mode():
        start = time.perf_counter()
        output = model.generate(
            **batch,
            adapter_names=[row.adapter for row in rows],
            do_sample=False,
            max_new_tokens=max_new_tokens,
            pad_token_id=pad_token,
            logits_processor=[count_step],
        )
        # After an encoder, the output starts with one token in place of the prompt.
        start_length = 1 if model.config.is_encoder_decoder else batch["input_ids"].shape[1]
        padded = output[:, start_length:].tolist()
        seconds = time.perf_counter() - start
    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [stops]
    return [_up_to_stop(answer, stops) for answer in padded], seconds


def _up_to_stop(tokens: list[int], stops: list[int]) -> list[int]:
    end = next((index for index, token in enumerate(tokens) if token in stops), len(tokens))
    return tokens[: end + 1]


def _formats(model: torch.nn.Module) -> str:
    weights = (value for module in model.modules() for value in vars(module).values())
    return " and ".join(sorted({w.format for w in weights if isinstance(w, Weight)})) or "dense"


def _print_answers(rows: list[_Row], answers: list[str]) -> None:
    width = max(len(row.adapter) for row in rows)
    for index, (row, answer) in enumerate(zip(rows, answers, strict=True)):
        if index == 0 or row.prompt != rows[index - 1].prompt:
            print(f"\n> {row.prompt}")
        aligned = textwrap.indent(answer.strip(), " " * (width + 4)).lstrip()
        print(f"  {row.adapter:{width}}  {aligned}")
    print()
