"""Models by name: one commit, from the cache when the Hub fails, and with honest errors."""

import shutil

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from mock_hub import NAME, serving
from stored_checkpoints import fp8, gptq
from tiny_models import random_tokens, save_model
from transformers import AutoModelForCausalLM

import linfuse

FAILURES = {
    "down": (503, ""),
    "rate limited": (429, ""),
    "gated": (401, "GatedRepo"),
    "private": (401, "RepoNotFound"),
}


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(llama.folder)
        yield hub


def assert_is(model, folder):
    expected = linfuse.load_model(folder)
    assert torch.equal(model(random_tokens()).logits, expected(random_tokens()).logits)


@pytest.mark.parametrize("failure", FAILURES.values(), ids=FAILURES)
def test_a_cached_model_loads_at_once_whatever_the_hub_answers(hub, llama, failure):
    for file in "config.json", "model.safetensors":
        hf_hub_download(NAME, file)
    hub.requests.clear()
    hub.failure = lambda _: failure
    assert_is(linfuse.load_model(NAME), llama.folder)
    assert (len(hub.requests), hub.waits) == (1, [])


def test_a_cached_model_loads_offline(hub, llama, monkeypatch):
    linfuse.load_model(NAME)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_is(linfuse.load_model(NAME), llama.folder)
    assert hub.requests == []


def test_a_second_load_asks_only_for_the_latest_commit(hub):
    linfuse.load_model(NAME)
    hub.requests.clear()
    linfuse.load_model(NAME)
    assert set(hub.requests) == {f"/{NAME}/resolve/main/config.json"}


def test_a_mirror_whose_404_has_no_reason(hub, llama):
    def failure(path):
        return None if path.rpartition("/")[2] in hub.commits[hub.main] else (404, "")

    hub.failure = failure
    assert_is(linfuse.load_model(NAME), llama.folder)


def test_every_file_is_of_the_commit_that_gave_the_config(hub, llama, tmp_path):
    newer = save_model(tmp_path / "newer", "llama", initializer_range=0.2)
    hub.failure = lambda path: hub.publish(newer) if "generation_config" in path else None
    assert_is(linfuse.load_model(NAME), llama.folder)
    assert_is(linfuse.load_model(NAME), newer)


@pytest.mark.parametrize("failure", [FAILURES["down"], FAILURES["gated"]])
@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "model.safetensors"])
def test_a_failed_request_is_not_a_missing_file(hub, file, failure):
    hub.failure = lambda path: failure if path.endswith(f"/{file}") else None
    with pytest.raises(OSError, match=f"{file} could not be fetched .*{failure[0]}") as raised:
        linfuse.load_model(NAME)
    assert not isinstance(raised.value, FileNotFoundError)


def test_weights_that_are_not_cached_are_not_called_missing(hub):
    hf_hub_download(NAME, "config.json")
    hub.failure = lambda _: FAILURES["down"]
    with pytest.raises(OSError, match=r"model\.safetensors is not cached.*503") as raised:
        linfuse.load_model(NAME)
    assert not isinstance(raised.value, FileNotFoundError)


def test_what_the_hub_lacks_is_missing(hub, llama, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"the folder does not exist, and .* 404"):
        linfuse.load_model("team/other")
    folder = shutil.copytree(llama.folder, tmp_path / "base")
    for file in "model.safetensors", "config.json":
        (folder / file).unlink()
        hub.publish(folder)
        with pytest.raises(FileNotFoundError, match=f"it has no {file}"):
            linfuse.load_model(NAME)
    hub.publish(llama.adapters["wide"])
    with pytest.raises(ValueError, match="holds an adapter"):
        linfuse.load_model(NAME)


def test_shards_are_fetched_and_a_second_format_is_not(hub, llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(llama.folder)
    model.save_pretrained(tmp_path / "shards", max_shard_size="60kB")
    torch.save(model.state_dict(), tmp_path / "shards/pytorch_model.bin")
    hub.publish(tmp_path / "shards")
    assert_is(linfuse.load_model(NAME), llama.folder)
    assert [path for path in hub.requests if path.endswith(".bin")] == []


def test_quantize_copies_the_files_that_the_hub_lists_or_fails(hub, command, llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "base")
    for file in "LICENSE.md", "README.md":
        (folder / file).write_text(file)
    hub.publish(folder)
    hub.failure = lambda path: FAILURES["down"] if "/tree/" in path else None
    status, _, errors = command("quantize", NAME, "--format", "int8", "-o", "out")
    assert (status, (tmp_path / "out").exists()) == (1, False)
    assert "the list of its files could not be fetched" in errors
    hub.failure = lambda _: None
    assert command("quantize", NAME, "--format", "int8", "-o", "out")[0] == 0
    assert [path.name for path in (tmp_path / "out").glob("*.md")] == ["LICENSE.md"]


def test_a_revision_and_a_subfolder(hub, llama, tmp_path):
    shutil.copytree(llama.folder, tmp_path / "repository/small/v1")
    shutil.copytree(llama.adapters["wide"], tmp_path / "repository/wide")
    hub.publish(tmp_path / "repository")
    revision = hub.main
    hub.publish(save_model(tmp_path / "newer", "llama", initializer_range=0.2))
    expected = llama.load()(random_tokens(), adapter_names="wide").logits
    for name in NAME, tmp_path / "repository":
        model = linfuse.load_model(name, revision=revision, subfolder="small/v1")
        model.load_adapter("wide", name, revision=revision, subfolder="wide")
        assert torch.equal(model(random_tokens(), adapter_names="wide").logits, expected)
        with pytest.raises(FileNotFoundError, match=r"it has no .*large"):
            linfuse.load_model(name, revision=revision, subfolder="large")
    with pytest.raises(ValueError, match="expected a path inside it"):
        linfuse.load_model(NAME, subfolder="../other")


def test_a_revision_that_the_hub_lacks_is_named(hub):
    linfuse.load_model(NAME)
    hub.failure = lambda path: (404, "RevisionNotFound") if "/v9/" in path else None
    with pytest.raises(OSError, match=r"Revision Not Found.*v9") as raised:
        linfuse.load_model(NAME, revision="v9")
    assert not isinstance(raised.value, FileNotFoundError)


def test_a_token_a_cache_and_local_files_only(hub, llama, tmp_path):
    options = {"cache_dir": tmp_path / "own", "token": "mock-token"}
    with pytest.raises(FileNotFoundError, match=r"is not cached.*local_files_only is set"):
        linfuse.load_model(NAME, **options, local_files_only=True)
    assert hub.requests == []
    linfuse.load_model(NAME, **options)
    hub.publish(llama.adapters["wide"])
    options["cache_dir"] = tmp_path / "adapters"
    linfuse.load_model(llama.folder, adapters={"a": NAME}, **options)
    assert hub.authorizations == {"Bearer mock-token"}
    assert not (tmp_path / "cache/models--team--model").exists()
    hub.requests.clear()
    model = linfuse.load_model(NAME, cache_dir=tmp_path / "own", local_files_only=True)
    model.load_adapter("a", NAME, cache_dir=tmp_path / "adapters", local_files_only=True)
    assert_is(model, llama.folder)
    assert hub.requests == []


def test_the_file_that_autogptq_names_after_its_settings(hub, stored):
    folder = (checkpoint := stored(gptq())).save()
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    hub.publish(folder)
    checkpoint.assert_weights_match(linfuse.load_model(NAME))


def test_settings_that_are_not_cached_are_not_called_absent(hub, stored):
    checkpoint = stored(fp8())
    del checkpoint.config["quantization_config"]
    hub.publish(checkpoint.save())
    for file in "config.json", "model.safetensors":
        hf_hub_download(NAME, file)
    hub.failure = lambda _: FAILURES["down"]
    with pytest.raises(OSError, match=r"hf_quant_config\.json is not cached.*503"):
        linfuse.load_model(NAME)
