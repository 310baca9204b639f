"""A model sharded over 2 and 4 ranks gives what the whole model gives."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from adapter_kinds import BASE, Kinds
from ranks import Ranks, alone_on_nccl
from stored_checkpoints import Stored, V, gptq, wide_model
from tiny_models import (
    Checkpoint,
    assert_logits_close,
    base_model,
    left_padded_batch,
    random_tokens,
    save_model,
)
from trained import trained
from transformers import GenerationConfig, MaxTimeCriteria

NAMES = ["dora", BASE, "lora_bias", "saved_head"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.stop()


def with_adapters(checkpoint, family, folder):
    kinds = Kinds(checkpoint, family, folder)
    return Checkpoint(checkpoint.folder, {n: kinds.folder(n) for n in NAMES if n != BASE})


def equals_the_whole(group, checkpoint, options):
    whole, sharded = checkpoint.load(**options), checkpoint.load(tp_group=group, **options)
    batch = {**left_padded_batch(whole.device), "adapter_names": NAMES}
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        assert_logits_close(sharded(**batch).logits, whole(**batch).logits)
    assert all_reduce.call_count == 2 * whole.config.num_hidden_layers
    assert sharded.model.layers[0].self_attn.o_proj.pool.k * group.size() == (
        whole.model.layers[0].self_attn.o_proj.pool.k
    )
    for method in {"num_beams": 2}, {"cache_implementation": "static"}:
        call = {**batch, **method, "max_new_tokens": 3}
        assert torch.equal(sharded.generate(**call), whole.generate(**call))


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("mistral", {"weights": "int8"}),
        ("qwen2", {"weights": "int4", "group_size": 32, "zero_point": True}),
        ("qwen3", {"weights": "fp8"}),
    ],
)
def test_each_family(ranks, tiny, tmp_path, size, family, options):
    ranks.run(size, equals_the_whole, with_adapters(tiny[family], family, tmp_path), options)


def test_biases_and_an_activation_that_is_not_fused(ranks, tmp_path):
    config = {"hidden_act": "relu2", "mlp_bias": True, "attention_bias": True}
    base = Checkpoint(save_model(tmp_path / "base", "llama", **config), {})
    checkpoint = with_adapters(base, "llama", tmp_path)
    ranks.run(4, equals_the_whole, checkpoint, {})
    fields = {"bias": "all", "modules_to_save": ["norm"], "trainable_token_indices": [3, 9]}
    trained(base_model(base.folder), checkpoint.adapters["lora_bias"], **fields)
    ranks.run(4, equals_the_whole, checkpoint, {})


def test_a_checkpoint_in_activation_order_with_layers_that_do_not_fuse(ranks, tmp_path):
    base = wide_model(tmp_path, "llama", tie_word_embeddings=False)
    stored = Stored(base, tmp_path, gptq(group=32, shuffle=True), r".*_proj|lm_head")
    stored.leave_dense(V)
    adapters = with_adapters(base, "llama", tmp_path).adapters
    adapters["lora_bias"] = base.adapters["wide"]  # the other has a copy of the dense head
    ranks.run(4, equals_the_whole, Checkpoint(stored.save(), adapters), {})


def swaps_adapters(group, checkpoint):
    whole, sharded = checkpoint.load(), checkpoint.load(tp_group=group, adapters=None, slots=1)
    for name, folder in checkpoint.adapters.items():
        sharded.load_adapter(name, folder)
    for name in NAMES * 2:
        batch = {**left_padded_batch(), "adapter_names": [name, BASE] * 2}
        assert_logits_close(sharded(**batch).logits, whole(**batch).logits)


def test_adapters_loaded_later_take_turns_in_a_slot(ranks, llama, tmp_path):
    ranks.run(2, swaps_adapters, with_adapters(llama, "llama", tmp_path))


def test_nccl(llama, tmp_path, gpu):
    checkpoint = with_adapters(llama, "llama", tmp_path)
    with alone_on_nccl(tmp_path) as group:
        equals_the_whole(group, checkpoint, {"weights": "int8", "device": gpu})


def samples_together(group, checkpoint):
    call = {**left_padded_batch(), "adapter_names": NAMES, "do_sample": True, "max_new_tokens": 4}
    whole, sharded = checkpoint.load(), checkpoint.load(tp_group=group)
    torch.manual_seed(0)
    expected = whole.generate(**call)
    torch.manual_seed(group.rank())
    assert torch.equal(sharded.generate(**call), expected)


def test_ranks_with_different_seeds_sample_the_same_tokens(ranks, llama, tmp_path):
    ranks.run(2, samples_together, with_adapters(llama, "llama", tmp_path))


def generates_in_step(group, checkpoint):
    whole, sharded = checkpoint.load(), checkpoint.load(tp_group=group)
    batch = left_padded_batch()
    for limit in (
        {"max_time": 60.0},
        {"generation_config": GenerationConfig(max_time=60.0)},
        {"stopping_criteria": [MaxTimeCriteria(60.0)]},
    ):
        with pytest.raises(ValueError, match="max_time is not supported with tp_group"):
            sharded.generate(**batch, **limit)
    call = {**batch, "cache_implementation": "static", "prefill_chunk_size": 3, "max_new_tokens": 3}
    assert torch.equal(sharded.generate(**call), whole.generate(**call))


def test_a_time_limit_is_refused_and_a_chunked_prompt_fills_a_static_cache(ranks, llama):
    ranks.run(2, generates_in_step, llama)


def disagrees(group, checkpoint):
    whole, sharded = checkpoint.load(), checkpoint.load(tp_group=group)
    tokens, rank = random_tokens(2), group.rank()
    message = r"ranks \[1\] of tp_group have other inputs or adapter_names"
    with pytest.raises(RuntimeError, match=message):
        sharded(tokens, adapter_names=["wide", ["narrow", BASE][rank]])
    with pytest.raises(RuntimeError, match=message):
        sharded(tokens.roll(rank, 0))
    with pytest.raises(RuntimeError, match=message):
        sharded.generate(tokens, max_new_tokens=2, sequence_bias={(5 + rank,): 100.0})
    assert_logits_close(sharded(tokens).logits, whole(tokens).logits)


def test_ranks_that_disagree_all_raise(ranks, llama):
    ranks.run(2, disagrees, llama)


def is_refused(group, checkpoint, message):
    with pytest.raises(ValueError, match=message):
        checkpoint.load(tp_group=group)


def test_models_that_cannot_be_sharded(ranks, tiny, tmp_path):
    ranks.run(2, is_refused, tiny["gpt2"], "a gpt2 model can't be sharded")
    base = save_model(tmp_path, "llama", num_attention_heads=6)
    ranks.run(4, is_refused, Checkpoint(base, {}), "6 query heads and 2 key-value heads")


def test_something_that_is_not_a_group(llama):
    with pytest.raises(TypeError, match="tp_group is 2, expected a process group"):
        llama.load(tp_group=2)
