"""Each quantised format, against PEFT on the weights that its codes stand for."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from stored_checkpoints import (
    UP,
    K,
    Q,
    Stored,
    V,
    awq,
    calls_in_a_block,
    compressed,
    fp8,
    gptq,
    gptq_tensors,
    quantised_layers,
    random_codes,
    wide_model,
)
from tiny_models import random_tokens

import linfuse
from linfuse._checkpoint import tensor_files

FUSED = {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}
QKV_APART = FUSED - {"qkv_proj"} | {"q_proj", "k_proj", "v_proj"}
ALL_APART = QKV_APART - {"gate_up_proj"} | {"gate_proj", "up_proj"}
PER_TOKEN = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
WEIGHT_ONLY = {
    "gptq 4 v1": gptq(),
    "gptq 4 v1 zeros": gptq(group=32, zeros=True),
    "gptq 4 v2 zeros": gptq(group=128, version=2, zeros=True),
    "gptq 8 v1 zeros": gptq(8, zeros=True),
    "gptq 8 v2 channel": gptq(8, group=None, version=2),
    "awq": awq(),
    "packed 4": compressed(),
    "packed 4 zeros": compressed(group=32, zeros=True),
    "packed 8 channel zeros": compressed(8, group=None, zeros=True),
    "fp8 blocks of 64": fp8(block=64),
}


@pytest.mark.parametrize("method", WEIGHT_ONLY.values(), ids=WEIGHT_ONLY)
def test_weights_are_exact_and_logits_match(stored, method, device):
    checkpoint = stored(method)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "load_model")
        model = checkpoint.load(device=device)
    checkpoint.assert_weights_match(model)
    checkpoint.assert_logits_match(model)
    assert calls_in_a_block(model) == FUSED


@pytest.mark.parametrize("method", [gptq(zeros=True), awq(), compressed(), fp8(128)])
def test_slabs_may_end_anywhere(stored, method, monkeypatch):
    monkeypatch.setattr(tensor_files, "_SLAB_BYTES", 3000)
    checkpoint = stored(method)
    checkpoint.assert_weights_match(checkpoint.load())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("method", [gptq(zeros=True), compressed(zeros=True)])
def test_codes_and_scales_do_not_depend_on_the_models_type(stored, method, dtype):
    checkpoint = stored(method)
    model = checkpoint.load(dtype=dtype)
    codes, scales, zeros = model.model.layers[1].mlp.down_proj.weight.unpack()
    expected = checkpoint.codes["model.layers.1.mlp.down_proj"]
    assert torch.equal(codes, expected.codes)
    torch.testing.assert_close(scales, expected.scales, rtol=0, atol=0)
    assert torch.equal(zeros.long(), expected.zeros)
    assert model(random_tokens()).logits.dtype == dtype


@pytest.mark.parametrize(("version", "word"), [(1, 0x77777777), (2, 0x88888888 - 2**32)])
def test_gptq_zero_points_are_not_off_by_one(stored, version, word):
    checkpoint = stored(gptq(version=version))
    name = "model.layers.0.self_attn.o_proj"
    checkpoint.tensors[f"{name}.qweight"].fill_(0x88888888 - 2**32)
    checkpoint.tensors[f"{name}.qzeros"].fill_(word)
    checkpoint.tensors[f"{name}.scales"].fill_(1)
    weight = checkpoint.load().get_submodule(name).weight
    assert not weight.dequantize().any()
    assert weight.unpack()[2] is None


@pytest.mark.parametrize("method", [gptq(group=32, shuffle=True), compressed(shuffle=True)])
def test_siblings_in_different_activation_orders_run_apart(stored, method, device):
    checkpoint = stored(method)
    model = checkpoint.load(device=device)
    assert calls_in_a_block(model) == ALL_APART
    checkpoint.assert_weights_match(model)
    checkpoint.assert_logits_match(model)


def test_siblings_in_one_activation_order_stay_fused(stored, device):
    orders = {}

    def make(n, k):
        layer = random_codes(n, k, "int4", group=32, zeros=True, shuffle=True)
        layer.g_idx = orders.setdefault(k, layer.g_idx)
        return layer, gptq_tensors(layer, 4)

    checkpoint = stored((gptq(group=32, zeros=True, shuffle=True)[0], make))
    model = checkpoint.load(device=device)
    assert calls_in_a_block(model) == FUSED
    assert torch.equal(
        model.model.layers[0].self_attn.qkv_proj.weight.g_idx.cpu().long(), orders[192]
    )
    checkpoint.assert_logits_match(model)


def test_fused_fp8_siblings_keep_their_own_scales(stored, device):
    checkpoint = stored(fp8())
    scales = {Q: 1.0, K: 2.0**-10, V: 2.0**-20}
    for name, scale in scales.items():
        checkpoint.codes[name].scales.fill_(scale)
        checkpoint.tensors[f"{name}.weight_scale"] = torch.tensor([scale])
        checkpoint.tensors[f"{name}.bias"].zero_()
    model = checkpoint.load(device=device)
    checkpoint.assert_weights_match(model)
    fused = model.model.layers[0].self_attn.qkv_proj
    assert (fused.weight.activations, fused.weight.activation_scale) == ("fp8", None)
    # fp8 holds these exactly, so that only the weights' scales are tested.
    x = torch.randint(-1, 2, (3, 192)).float() * 448
    outputs = fused(x.to(device)).cpu().split(list(fused.pool.widths), dim=1)
    for name, output in zip(scales, outputs, strict=True):
        expected = x @ checkpoint.codes[name].weight().T
        assert (output - expected).abs().max() <= 1e-3 * expected.abs().max()


def test_block_scales_follow_their_rows_into_a_stack(stored):
    checkpoint = stored(fp8(block=128))
    weight = checkpoint.load().model.layers[0].self_attn.qkv_proj.weight
    q, k, v = (checkpoint.codes[name].scales for name in (Q, K, V))
    # q ends, and k starts, in the middle of a block of the stack.
    expected = [q[0].expand(128, 2), q[1].expand(64, 2), k.expand(96, 2), v.expand(96, 2)]
    assert torch.equal(weight.unpack()[1], torch.cat(expected))
    assert (weight.group_size, weight.activations) == (128, "fp8")


def test_block_scales_may_be_powers_of_two(stored):
    checkpoint = stored(fp8(block=128))
    for name, codes in checkpoint.codes.items():
        codes.scales = codes.scales.to(torch.float8_e8m0fnu)
        checkpoint.tensors[f"{name}.weight_scale_inv"] = codes.scales
    checkpoint.assert_weights_match(checkpoint.load())


def test_siblings_with_different_static_scales_run_apart(stored, device):
    checkpoint = stored(fp8())
    checkpoint.settings["activation_scheme"] = "static"
    for name in checkpoint.codes:
        checkpoint.tensors[f"{name}.input_scale"] = torch.tensor(0.5 if name == K else 0.25)
    model = checkpoint.load(device=device)
    assert (calls_in_a_block(model, 0), calls_in_a_block(model, 1)) == (QKV_APART, FUSED)
    scales = {m.sources[0]: m.weight.activation_scale for m in quantised_layers(model)}
    assert scales == {name: 0.5 if name == K else 0.25 for name in scales}
    checkpoint.assert_weights_match(model)


@pytest.mark.parametrize(
    ("method", "key", "entry"),
    [
        (compressed(), "ignore", ["lm_head", V]),
        (compressed(), "ignore", ["re:lm_", r"re:.*\.0\..*v_proj"]),
        (fp8(64), "ignored_layers", [V]),
        (fp8(64), "modules_to_not_convert", ["*layers.0.*.v_proj", "mlp.gate"]),
        (awq(), "modules_to_not_convert", ["0.self_attn.v_proj"]),
        (gptq(), "dynamic", {r"-:.*\.0\..*v_proj": {}}),
    ],
)
def test_a_listed_layer_stays_dense(stored, method, key, entry, device):
    checkpoint = stored(method)
    checkpoint.settings[key] = entry
    with pytest.raises(ValueError, match=f"config does not have {V} quantised, but the files hold"):
        checkpoint.load()
    checkpoint.leave_dense(V)
    model = checkpoint.load(device=device)
    assert (calls_in_a_block(model, 0), calls_in_a_block(model, 1)) == (QKV_APART, FUSED)
    checkpoint.assert_weights_match(model)
    checkpoint.assert_logits_match(model)


def test_a_class_may_be_ignored(stored):
    checkpoint = stored(compressed(), layers="none")
    checkpoint.settings["ignore"] = ["Linear"]
    model = checkpoint.load()
    assert not quantised_layers(model)
    checkpoint.assert_logits_match(model)


def test_gptq_rules_change_a_layers_format(stored, device):
    checkpoint = stored(gptq())
    rules = {r"+:.*1\.mlp\.up": {"bits": 8, "group_size": 32}, r"-:.*1\.mlp\.up": {}}
    checkpoint.settings["dynamic"] = rules
    checkpoint.put(UP, gptq(8, group=32)[1])
    model = checkpoint.load(device=device)
    assert calls_in_a_block(model, 1) == FUSED - {"gate_up_proj"} | {"gate_proj", "up_proj"}
    checkpoint.assert_weights_match(model)
    checkpoint.assert_logits_match(model)


@pytest.mark.parametrize("method", [gptq(zeros=True), compressed(8, zeros=True), fp8(64)])
@pytest.mark.parametrize("says_tied", [False, True])
def test_a_quantised_head(stored, method, says_tied, device):
    checkpoint = stored(method, layers=".*_proj|lm_head")
    checkpoint.settings["ignore"] = []
    checkpoint.config["tie_word_embeddings"] = says_tied
    model = checkpoint.load(device=device)
    assert "lm_head" in checkpoint.codes
    checkpoint.assert_weights_match(model)
    checkpoint.assert_logits_match(model)


@pytest.mark.parametrize(
    ("family", "layers"),
    [("gpt2", r".*\.c_\w+"), ("gpt_neox", r".*(dense\w*|query_key_value)|embed_out")],
)
def test_transposed_and_renamed_layers(tmp_path, family, layers):
    checkpoint = Stored(wide_model(tmp_path, family), tmp_path, gptq(zeros=True), layers)
    model = checkpoint.load()
    assert len(quantised_layers(model)) == len(checkpoint.codes) >= 8
    checkpoint.assert_logits_match(model)


def test_a_weight_and_its_scales_may_be_in_different_shards(stored):
    checkpoint = stored(gptq(zeros=True))
    folder = checkpoint.save()
    (folder / "model.safetensors").unlink()
    places = {key: f"part-{i % 3}.safetensors" for i, key in enumerate(checkpoint.tensors)}
    for file in set(places.values()):
        keys = [key for key in places if places[key] == file]
        save_file({key: checkpoint.tensors[key].contiguous() for key in keys}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    checkpoint.assert_weights_match(linfuse.load_model(folder))


def test_an_early_gptq_checkpoint(stored):
    """Its settings and its file have other names, and it has biases of zeros but no g_idx."""
    checkpoint = stored(gptq())
    del checkpoint.config["quantization_config"], checkpoint.tensors[f"{Q}.g_idx"]
    checkpoint.tensors[f"{UP}.bias"] = torch.zeros(160)
    folder = checkpoint.save()
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}')
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    checkpoint.assert_weights_match(linfuse.load_model(folder))


def test_an_early_awq_checkpoint(stored):
    checkpoint = stored(awq())
    del checkpoint.config["quantization_config"]
    folder = checkpoint.save()
    (folder / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 32}')
    checkpoint.assert_weights_match(linfuse.load_model(folder))


@pytest.mark.parametrize("zeros", [False, True])
def test_an_early_compressed_tensors_checkpoint(stored, zeros):
    checkpoint = stored(compressed(zeros=zeros))
    checkpoint.config["compression_config"] = checkpoint.config.pop("quantization_config")
    checkpoint.settings |= {"quantization_status": "frozen", "sparsity_config": {"format": "dense"}}
    for name, codes in checkpoint.codes.items():
        checkpoint.tensors[f"{name}.weight_zero_point"] = codes.zeros.to(torch.int8)
        checkpoint.tensors[f"{name}.weight_g_idx"] = torch.full_like(codes.g_idx, -1).int()
    checkpoint.assert_weights_match(checkpoint.load())


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (compressed(4, inputs=PER_TOKEN), "int8 activations beside int4 in groups of 64"),
        (compressed(8, inputs=PER_TOKEN), "int8 activations beside int8 in groups of 64"),
        (compressed(8, None, zeros=True, inputs=PER_TOKEN), "beside int8 per channel, zero points"),
        (compressed(8, None, inputs={**PER_TOKEN, "symmetric": False}), "asymmetric int8"),
        (compressed(8, None, inputs={**PER_TOKEN, "strategy": "group"}), "grouped int8"),
        (({**gptq()[0], "activation": "w4afp8"}, gptq()[1]), "activations beside GPTQ"),
    ],
)
def test_activations_that_the_kernels_lack_stay_unquantised(stored, method, message):
    checkpoint = stored(method)
    with pytest.warns(UserWarning, match=f"{message}.* run with unquantised activations"):
        model = checkpoint.load()
    checkpoint.assert_logits_match(model)


@pytest.mark.parametrize(
    ("options", "group_size"),
    [({}, 64), ({"group_size": "channel"}, None), ({"group_size": 32}, 32)],
)
def test_int4_on_load_is_in_groups_of_64_by_default(grouped, options, group_size):
    name = "model.layers.0.self_attn.o_proj"
    original = load_file(grouped.folder / "model.safetensors")[f"{name}.weight"]
    expected = linfuse.pack(original, "int4", group_size=group_size)
    weight = grouped.load(weights="int4", **options).get_submodule(name).weight
    assert weight.group_size == group_size
    assert torch.equal(weight.dequantize(), expected.dequantize())


@pytest.mark.parametrize(("group", "stated"), [(32, None), (None, None), (None, "channel")])
def test_the_default_groups_contradict_no_checkpoint(stored, group, stated):
    checkpoint = stored(gptq(group=group))
    checkpoint.assert_weights_match(checkpoint.load(weights="int4", group_size=stated))


def test_a_group_size_that_is_another_word(grouped):
    with pytest.raises(ValueError, match="group_size is 'row', expected a number or 'channel'"):
        grouped.load(weights="int4", group_size="row")


def test_options_that_agree_with_the_checkpoint_change_nothing(stored):
    checkpoint = stored(gptq(zeros=True))
    checkpoint.leave_dense(V)
    checkpoint.assert_weights_match(checkpoint.load(weights="int4", group_size=64))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int8"}, "weights is 'int8'"),
        ({"weights": "dense"}, "weights is 'dense'"),
        ({"weights": "int4", "group_size": 32}, "group_size is 32"),
        ({"weights": "int4", "group_size": "channel"}, "group_size is 'channel'"),
        ({"weights": "int4", "zero_point": True}, "zero_point is True"),
    ],
)
def test_options_that_contradict_the_checkpoint_are_refused(stored, options, message):
    with pytest.raises(ValueError, match=f"{message}, but .* quantised, to int4 in groups of 64"):
        stored(gptq()).load(**options)
