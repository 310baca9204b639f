"""The calls that users of Transformers and PEFT already make."""

import pytest
import torch
import transformers
from family_table import family
from tiny_models import (
    MIXED,
    assert_logits_close,
    base_model,
    peft_alone,
    random_tokens,
    word_tokenizer,
)
from transformers import pipeline

import linfuse

BASE = "__base__"


@pytest.fixture
def model(llama):
    return llama.load()


def judge(llama, name):
    return peft_alone(base_model(llama.folder), llama.adapters.get(name))


def serves(model, name):
    tokens = random_tokens()
    return torch.equal(model(tokens).logits, model(tokens, adapter_names=[name] * 4).logits)


def test_one_name_for_all_rows(model, llama):
    tokens, peft = random_tokens(), judge(llama, "wide")
    assert_logits_close(model(tokens, adapter_names="wide").logits, peft(tokens).logits)
    options = {"max_new_tokens": 4, "num_beams": 2}
    expected = peft.generate(tokens, **options)
    assert torch.equal(model.generate(tokens, adapter_names="wide", **options), expected)


def test_set_adapter_is_for_the_calls_that_name_none(model):
    tokens = random_tokens()
    mixed = model(tokens, adapter_names=MIXED).logits
    assert model.active_adapters() == []
    for given, name in ("wide", "wide"), ([], BASE), (["narrow"], "narrow"), (BASE, BASE):
        model.set_adapter(given)
        assert model.active_adapters() == [name] * (name != BASE)
        assert serves(model, name)
        assert torch.equal(model(tokens, adapter_names=MIXED).logits, mixed)
    model.set_adapter("wide")
    for bad, message in ("other", "'other' is not loaded"), (["wide", "narrow"], "expected one"):
        with pytest.raises(ValueError, match=message):
            model.set_adapter(bad)
    model.disable_adapters()
    assert serves(model, BASE)
    model.enable_adapters()
    assert serves(model, "wide")


@pytest.mark.parametrize("first", [BASE, "wide"])
def test_a_running_generate_keeps_its_adapter(model, first):
    def switch(_, scores):
        model.set_adapter("narrow")
        return scores

    expected = model.generate(random_tokens(), adapter_names=first, max_new_tokens=4)
    model.set_adapter(first)
    actual = model.generate(random_tokens(), max_new_tokens=4, logits_processor=[switch])
    assert torch.equal(actual, expected)


def test_a_part_gets_the_active_adapter_or_raises(model, llama):
    model.set_adapter("wide")
    expected = judge(llama, "wide").model.model(random_tokens())[0]
    assert_logits_close(model.model(random_tokens())[0], expected)
    mlp, x = model.model.layers[0].mlp, torch.ones(1, 48)
    with pytest.raises(RuntimeError, match="outside a call of the model, where the adapter of"):
        mlp(x)
    model.delete_adapter("wide")
    assert_logits_close(mlp(x), judge(llama, BASE).model.layers[0].mlp(x))


@pytest.mark.parametrize("outer", [None, "narrow"])
def test_a_part_gets_the_active_adapter_within_another_models_call(model, llama, outer):
    def embed(_, scores):
        states.append(model.model(tokens)[0])
        return scores

    states, tokens = [], random_tokens()
    model.set_adapter("wide")
    llama.load().generate(tokens, adapter_names=outer, max_new_tokens=1, logits_processor=[embed])
    assert_logits_close(states[0], judge(llama, "wide").model.model(tokens)[0])


def test_a_layer_with_an_active_adapter_raises_within_another_models_call(model, llama):
    def call_a_layer(_, scores):
        return model.model.layers[0].mlp(torch.ones(1, model.config.hidden_size))

    model.set_adapter("wide")
    with pytest.raises(RuntimeError, match="ran outside a call of the model"):
        llama.load().generate(random_tokens(), max_new_tokens=1, logits_processor=[call_a_layer])


def test_listing_and_deleting(model, llama):
    assert {name: config.r for name, config in model.peft_config.items()} == {
        "narrow": 3,
        "wide": 8,
    }
    model.set_adapter("wide")
    with pytest.raises(ValueError, match="'other' is not loaded"):
        model.delete_adapter(["narrow", "other"])
    assert list(model.peft_config) == ["narrow", "wide"]
    model.unload_adapter("wide")
    with pytest.raises(ValueError, match="'wide' is not loaded"):
        model(random_tokens())
    model.load_adapter("wide", llama.adapters["narrow"])
    assert serves(model, "narrow")
    model.delete_adapter(["narrow", "wide"])
    assert (model.peft_config, model.active_adapters()) == ({}, [])
    assert serves(model, BASE)


def test_sizes(llama):
    original, dense = base_model(llama.folder), llama.load(adapters=None)
    int8 = llama.load(adapters=None, weights="int8")
    for options in {}, {"exclude_embeddings": True}:
        counts = {model.num_parameters(**options) for model in (original, dense, int8)}
        assert len(counts) == 1
    assert int8.num_parameters(only_trainable=True) == 0
    assert 1 <= dense.get_memory_footprint() / original.get_memory_footprint() < 1.2
    layers = sum(p.numel() for name, p in original.named_parameters() if "_proj" in name)
    saved = dense.get_memory_footprint() - int8.get_memory_footprint()
    assert 2 * layers < saved < 3 * layers
    before = int8.get_memory_footprint()
    int8.load_adapter("wide", llama.adapters["wide"])
    factors = sum(p.nbytes for n, p in judge(llama, "wide").named_parameters() if "lora_" in n)
    assert int8.get_memory_footprint() - before >= factors


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bfloat16", torch.bfloat16),
        ("fp16", torch.half),
        ("torch.half", torch.half),
        ("auto", torch.float),
    ],
)
def test_a_dtype_by_name(llama, name, dtype):
    assert llama.load(dtype=name)(random_tokens()).logits.dtype == dtype


def test_attn_implementation(llama):
    output = llama.load(attn_implementation="eager")(random_tokens(), output_attentions=True)
    assert [each.shape for each in output.attentions] == [(4, 4, 7, 7)] * 2
    with pytest.raises(ValueError, match="unheard_of"):
        llama.load(attn_implementation="unheard_of")


def test_a_pipeline(llama, device):
    def texts(model, **options):
        pipe = pipeline("text-generation", model, tokenizer=word_tokenizer(), device=model.device)
        return pipe(["w5 w6 w7", "w9"], max_new_tokens=5, do_sample=False, **options)

    model, expected = llama.load(device=device), texts(judge(llama, "wide"))
    assert texts(model) != expected
    assert texts(model, adapter_names="wide") == expected
    model.set_adapter("wide")
    assert texts(model) == expected


def test_lm_eval(model, llama):
    evaluator = pytest.importorskip("lm_eval.models.huggingface").HFLM
    request = pytest.importorskip("lm_eval.api.instance").Instance

    def results(model):
        wrapped = evaluator(pretrained=model, tokenizer=word_tokenizer(), batch_size=2)
        pairs = [request("loglikelihood", {}, ("w5 w6", f" w{n} w8"), n) for n in (7, 9, 11)]
        prompt = request("generate_until", {}, ("w5 w6", {"until": ["w3 "], "max_gen_toks": 5}), 0)
        return [score for score, _ in wrapped.loglikelihood(pairs)], wrapped.generate_until(
            [prompt]
        )

    scores, texts = results(judge(llama, "wide").merge_and_unload())
    assert results(model)[0] != pytest.approx(scores, abs=1e-3)
    model.set_adapter("wide")
    assert results(model) == (pytest.approx(scores, abs=1e-3), texts)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_model_that_is_loaded_already_is_left_as_it_was(llama, weights, device):
    original, tokens = base_model(llama.folder).to(device), random_tokens(device=device)
    before = original(tokens).logits
    model = linfuse.load_model(original, weights, llama.adapters)
    assert torch.equal(original(tokens).logits, before)
    assert all(parameter.requires_grad for parameter in original.parameters())
    assert model.lm_head.weight is model.get_input_embeddings().weight
    for parameter in original.parameters():
        parameter.data.zero_()
    expected = llama.load(weights=weights, device=device)(tokens, adapter_names=MIXED).logits
    assert torch.equal(model(tokens, adapter_names=MIXED).logits, expected)


def test_what_cannot_be_handed_over(model, llama):
    for given, options, message in [
        (model, {}, "from load_model already"),
        (judge(llama, "wide"), {}, "PEFT's layers"),
        (base_model(llama.folder).to("meta"), {"device": "cpu"}, "weights are on"),
        (base_model(llama.folder), {"dtype": "bf16"}, "its type is torch.float32"),
        (base_model(llama.folder), {"revision": "main"}, "for a name or a folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            linfuse.load_model(given, **options)
    with pytest.raises(TypeError, match="the model is a Linear"):
        linfuse.load_model(torch.nn.Linear(1, 1))


def test_a_model_of_the_callers_own_code(llama):
    class Doubling(transformers.LlamaForCausalLM):
        def forward(self, input_ids):
            return 2 * super().forward(input_ids).logits

    model = linfuse.load_model(Doubling.from_pretrained(llama.folder), adapters=llama.adapters)
    expected = llama.peft()(random_tokens(), adapter_names=MIXED).logits
    assert_logits_close(model(random_tokens(), adapter_names=MIXED), 2 * expected)


def test_a_checkpoint_that_names_a_class_with_towers_and_holds_none(tmp_path):
    whole = family("qwen3_5").model()
    state = {key: value for key, value in whole.state_dict().items() if ".visual." not in key}
    whole.save_pretrained(tmp_path, state_dict=state)
    model = linfuse.load_model(tmp_path)
    assert isinstance(model, transformers.Qwen3_5ForCausalLM)
    assert_logits_close(model(random_tokens()).logits, whole(random_tokens()).logits)


@pytest.mark.parametrize(
    "stated", [None, ["LLaMAForCausalLM"], ["MistralForCausalLM"], ["logging"]]
)
def test_a_name_that_is_no_class_of_the_family(llama, tmp_path, stated):
    original = base_model(llama.folder)
    original.save_pretrained(tmp_path)
    original.config.architectures = stated
    original.config.save_pretrained(tmp_path)
    assert isinstance(linfuse.load_model(tmp_path), transformers.LlamaForCausalLM)


def test_choosing_the_class(llama):
    for chosen in transformers.AutoModel, transformers.LlamaModel:
        model = llama.load(model_class=chosen)
        assert isinstance(model, transformers.LlamaModel)
        assert not hasattr(model, "generate")
    for chosen in transformers.BertModel, transformers.AutoModelForSeq2SeqLM:
        with pytest.raises(ValueError, match=f"a llama model, which {chosen.__name__} can't open"):
            llama.load(model_class=chosen)
    with pytest.raises(TypeError, match="model_class is 'AutoModel', expected a class"):
        llama.load(model_class="AutoModel")
