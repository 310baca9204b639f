"""The linfuse command."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from tiny_models import word_tokenizer
from transformers import AutoTokenizer

import linfuse
from linfuse import _native


@pytest.fixture(scope="module")
def folder(llama, tmp_path_factory):
    """The tiny model, with a tokenizer whose words are w3, w4 and so on."""
    folder = shutil.copytree(llama.folder, tmp_path_factory.mktemp("command") / "model")
    word_tokenizer(chat_template="w9 {{ messages[0].content }}").save_pretrained(folder)
    return folder


def test_version_through_python_m():
    arguments = [sys.executable, "-m", "linfuse", "--version"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert result.stdout == f"linfuse {linfuse.__version__}\n"


@pytest.mark.parametrize("words", [[], ["generate"], ["quantize"], ["bench"], ["info"]])
def test_help(command, words):
    status, output, _ = command(*words, "--help")
    assert status == 0
    assert output.startswith(" ".join(["usage: linfuse", *words]))


def test_the_cpu_benchmark_fits_100_columns(command, tmp_path):
    options = "--device cpu --cold-mib 1 --shape 128x128 --tokens 1 16 --op w8a32 layer_w8a32"
    status, output, _ = command("bench", *options.split(), "--json", tmp_path / "results.json")
    *printed, _ = output.splitlines()  # The last has the file's path.
    assert status == 0
    assert all(heading in output for heading in ("read_us", "vs_int8", "unfused_us", "kernel"))
    # There is room for longer times, and for the name of the default layer.
    assert max(len(line) for line in printed if "128x128" in line) <= 90
    assert max(map(len, printed)) <= 100


def test_info_lists_the_build_and_every_kernel(command):
    status, output, _ = command("info")
    assert status == 0
    for text in [linfuse.__version__, *_native.build_info().values(), *_native.kernel_names()]:
        assert text in output


@pytest.mark.parametrize(("flags", "template"), [([], "w9 "), (["--raw"], "")])
def test_generate_prints_what_peft_generates(command, llama, folder, device, flags, template):
    status, output, _ = command(
        *("generate", folder, "--device", device, "--dtype", "fp32", "--max-new-tokens", 5, *flags),
        *(f"--adapter={name}={path}" for name, path in llama.adapters.items()),
        *("--prompt", "w5 w6 w7", "wide", "narrow", "--prompt", "w8"),
    )
    assert status == 0
    tokenizer, peft, total = AutoTokenizer.from_pretrained(folder), llama.peft(device), 0
    for prompt, name in [("w5 w6 w7", "wide"), ("w5 w6 w7", "narrow"), ("w8", "__base__")]:
        tokens = torch.tensor([tokenizer.encode(template + prompt)], device=device)
        text = peft.generate(input_ids=tokens, adapter_names=[name], max_new_tokens=5)
        answer = text[0, tokens.shape[1] :]
        total += len(answer)
        assert f"  {name:8}  {tokenizer.decode(answer, skip_special_tokens=True)}\n" in output
    assert re.search(rf"^{total} tokens in [\d.]+ s: [\d.]+ tokens/s", output, re.MULTILINE)


@pytest.mark.parametrize("options", ["int4 --zero-point", "fp8 --activations fp8"])
def test_generate_quantises_on_load_as_quantize_does(command, folder, tmp_path, options):
    options = [*options.split(), "--group-size", "channel"]
    prompt = ["-p", "w5 w6", "--max-new-tokens", 5, "--device", "cpu"]
    assert command("quantize", folder, "-o", tmp_path / "out", "--format", *options)[0] == 0
    on_load = command("generate", folder, *prompt, "--weights", *options)[1]
    stored = command("generate", tmp_path / "out", *prompt)[1]
    assert on_load.splitlines()[:-1] == stored.splitlines()[:-1]
    assert all(f"{options[0]} weights" in output for output in (on_load, stored))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "COMMAND"),
        ("generate {model}", "--prompt"),
        ("generate {model} -p w5 -a wide", "expected NAME=FOLDER"),
        ("generate {model} -p w5 --max-new-tokens 0", "positive integer"),
        ("generate {model} -p w5 --max-new-tokens 1000", "model's 64 positions"),
        ("generate {model} -p w5 w6", "names the adapter 'w6'"),
        ("generate {model} -p w5 -a a={wide}", "no prompt uses the adapter 'a'"),
        ("generate {model} -p w5 a -a a={wide} -a a={wide}", "given twice"),
        ("generate {model} -p w5 a -a a={model}", "has no adapter_config.json"),
        ("generate {model} -p w5 --weights int3", "int3"),
        ("generate {model} -p w5 --device gpu", "device is 'gpu'"),
        ("generate {model}/absent -p w5", "does not exist"),
    ],
)
def test_an_error_is_one_line_and_a_failing_status(command, llama, folder, arguments, message):
    words = [word.format(model=folder, **llama.adapters) for word in arguments.split()]
    status, output, errors = command(*words)
    assert status != 0
    assert output == ""
    assert re.fullmatch(rf"linfuse: error: .*{re.escape(message)}.*\n", errors)


def test_inspect_shows_modules_ranks_and_size(command, llama):
    status, out, _ = command("inspect", llama.adapters["narrow"])
    assert status == 0
    assert re.search(r"model\.layers\.\*\.mlp\.up_proj +48 +70 +3 +1\.67 +2\n", out)
    assert f"{2 * 3 * (48 + 70 + 48 + 48 + 48 + 24):,} parameters" in out


def test_inspect_blames_a_config_that_builds_no_model(command, llama, tmp_path):
    config = json.loads((llama.folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "hidden_act": "none such"}))
    status, _, error = command("inspect", llama.adapters["narrow"], "--model", tmp_path)
    assert status != 0
    assert "can't use its config.json" in error


@pytest.mark.parametrize(
    "arguments",
    ["inspect {wide} --model", "bench --device cpu --model", "bench --device cpu --decode-step"],
)
def test_no_command_offers_to_run_a_checkpoints_own_code(
    command, llama, tmp_path, monkeypatch, arguments
):
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "n")
    config = {"model_type": "vit", "auto_map": {"AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = [word.format(**llama.adapters) for word in arguments.split()]
    status, _, error = command(*words, tmp_path)
    assert (status, questions) == (1, [])
    assert error.startswith(f"linfuse: error: {words[0]}: {tmp_path}: 'vit' needs custom code")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_inspect_says_whether_it_fits(command, tiny, family, model):
    status, out, _ = command(
        "inspect", tiny[family].adapters["wide"], "--model", tiny[model].folder
    )
    verdict = "It fits" if family == model else "It does not fit .*no module named"
    assert status == (family != model)
    assert re.match(verdict, out.splitlines()[-1])
