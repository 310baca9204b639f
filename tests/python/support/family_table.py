"""The families that are tested. Run this file for the table in docs/models.md."""

from collections.abc import Callable
from dataclasses import dataclass, field

from family_models import prompt_rows, speech_rows, text_rows, tiny_model, translation_rows


@dataclass(frozen=True)
class Family:
    model_type: str
    task: str
    rows: Callable = text_rows
    fields: dict = field(default_factory=dict)
    # What all-linear has to leave out: PEFT can't train it.
    excluded: tuple = ()
    # PEFT adds these to all-linear only in the families whose experts were once linear layers.
    parameters: tuple = ()

    def model(self):
        return tiny_model(self.model_type, self.task, **self.fields)


def _plain(task, names, rows=text_rows):
    return [Family(name, task, rows) for name in names.split()]


def _causal(name, *excluded, **fields):
    return Family(name, "ForCausalLM", text_rows, fields, excluded)


def _with_experts(name, **fields):
    return Family(name, "ForCausalLM", text_rows, fields, parameters=_EXPERTS)


def _image_text(name, rows, *excluded, **fields):
    return Family(name, "ForImageTextToText", rows, fields, excluded)


_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
_BOTH = {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_MLA = {"head_dim": 8}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
_GEMMA4 |= {"num_kv_shared_layers": 2, "global_head_dim": 16}
_SQUARE = {"image_size": 16, "patch_size": 4}
_IMAGE = {"pixel_values": (1, 3, 16, 16)}
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
}
_PATCHES = {"patch_size": 2}
_GRID = prompt_rows(4, "mm_token_type_ids", pixel_values=(16, 24), image_grid_thw=[[1, 4, 4]])
_TILES = prompt_rows(4, pixel_values=(1, 1, 3, 16, 16))
_MEL = {"num_mel_bins": 8, "max_source_positions": 8}
_WAVE = speech_rows("input_values", 2000)
_CONVOLUTIONS = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4}
_PLAIN_EXPERTS = "aria_text glm4_moe granitemoe minimax_m2 mixtral olmoe qwen2_moe qwen3_moe"
_CLAMPED = {"swiglu_limit": 0.5}

TABLE = {
    "Causal": [
        *_plain(
            "ForCausalLM",
            "apertus arcee bloom cohere cohere2 ernie4_5 exaone4 falcon gemma gemma2 gemma3_text "
            "glm glm4 gpt2 gpt_bigcode gpt_neox gptj granite helium llama ministral3 mistral mpt "
            "olmo olmo2 olmo3 opt phi phi3 qwen2 qwen3 seed_oss smollm3 stablelm "
            "starcoder2",
        ),
        _causal("gemma4_text", **_GEMMA4),
        _causal("hunyuan_v1_dense", head_dim=16),
        _causal("minicpm3", **_MLA),
        _causal("nemotron", num_key_value_heads=2),
    ],
    "Causal, with recurrent layers": [
        _causal("bamba", **_MAMBA, attn_layer_indices=[1]),
        _causal("falcon_h1", "out_proj", **_MAMBA, mamba_d_ssm=64),
        _causal("falcon_mamba", "out_proj"),
        _causal("granitemoehybrid", **_MAMBA, **_BOTH, num_local_experts=0),
        _causal("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1),
        _causal("lfm2", layer_types=["conv", "full_attention"]),
        _causal("mamba", "out_proj"),
        _causal("mamba2", "out_proj", num_heads=4),
        _causal("qwen3_5_text", **_BOTH),
    ],
    "With experts, which have LoRA too": [
        *map(_with_experts, _PLAIN_EXPERTS.split()),
        *(
            _with_experts(name, **fields)
            for name, fields in {
                **dict.fromkeys(["deepseek_v3", "deepseek_v32", "glm4_moe_lite"], _MLA),
                **dict.fromkeys(["qwen3_5_moe_text", "qwen3_next"], _BOTH),
                "deepseek_v2": {**_MLA, "num_experts_per_tok": 2},
                "ernie4_5_moe": {"moe_k": 2},
                "gpt_oss": _CLAMPED,
                "hunyuan_v1_moe": {"head_dim": 16, "moe_topk": 2},
                "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
                "minimax_m3_vl_text": _CLAMPED,
            }.items()
        ),
        Family(
            "qwen3_vl_moe",
            "ForImageTextToText",
            _GRID,
            {
                "text_config": _MROPE,
                "vision_config": {**_PATCHES, "deepstack_visual_indexes": [0, 1]},
            },
            parameters=_EXPERTS,
        ),
    ],
    "Images or audio, and text": [
        _image_text(
            "gemma3",
            prompt_rows(4, "token_type_ids", **_IMAGE),
            vision_config=_SQUARE,
            mm_tokens_per_image=4,
        ),
        _image_text(
            "gemma4",
            prompt_rows(
                4,
                "mm_token_type_ids",
                pixel_values=(1, 16, 12),
                image_position_ids=[[[x, y] for y in range(4) for x in range(4)]],
            ),
            text_config=_GEMMA4,
            vision_config={
                **{"hidden_size": 32, "num_hidden_layers": 1, "intermediate_size": 48},
                **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16},
                **{"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 4},
            },
        ),
        _image_text("idefics3", _TILES, vision_config=_SQUARE),
        _image_text(
            "internvl",
            prompt_rows(4, **_IMAGE),
            vision_config={"image_size": [16, 16], "patch_size": [4, 4]},
        ),
        _image_text(
            "llama4",
            prompt_rows(4, **_IMAGE),
            "router",
            vision_config={**_SQUARE, "intermediate_size": 128},
        ),
        _image_text("llava", prompt_rows(16, **_IMAGE), vision_config=_SQUARE),
        _image_text(
            "mistral3", prompt_rows(4, **_IMAGE, image_sizes=[[16, 16]]), vision_config=_SQUARE
        ),
        _image_text(
            "paligemma", prompt_rows(16, "token_type_ids", **_IMAGE), vision_config=_SQUARE
        ),
        _image_text("qwen2_vl", _GRID, text_config=_MROPE, vision_config=_PATCHES),
        _image_text(
            "qwen2_5_vl",
            _GRID,
            text_config=_MROPE,
            vision_config={**_PATCHES, "window_size": 8, "fullatt_block_indexes": [1]},
        ),
        _image_text(
            "qwen3_vl",
            _GRID,
            text_config=_MROPE,
            vision_config={**_PATCHES, "deepstack_visual_indexes": [0, 1]},
        ),
        _image_text("qwen3_5", _GRID, text_config=_BOTH, vision_config=_PATCHES),
        _image_text("smolvlm", _TILES, vision_config=_SQUARE),
        Family(
            "voxtral",
            "ForSeq2SeqLM",
            prompt_rows(2, input_features=(1, 8, 16)),
            {"audio_config": {**_MEL, "intermediate_size": 128}},
        ),
    ],
    "Sequence to sequence": _plain(
        "ForSeq2SeqLM", "bart m2m_100 marian mbart mt5 pegasus t5 t5gemma umt5", translation_rows
    ),
    "Speech": [
        Family("hubert", "ForCTC", _WAVE, _CONVOLUTIONS),
        Family("moonshine", "ForSpeechSeq2Seq", _WAVE),
        Family("wav2vec2", "ForCTC", _WAVE, _CONVOLUTIONS),
        Family("whisper", "ForSpeechSeq2Seq", speech_rows("input_features", 8, 16), _MEL),
    ],
    "Reranking and classifying": [
        *_plain(
            "ForSequenceClassification",
            "albert bert distilbert electra modernbert roberta xlm-roberta",
        ),
        Family(
            "deberta-v2",
            "ForSequenceClassification",
            fields={"relative_attention": True, "share_att_key": True, "pos_att_type": ["c2p"]},
        ),
        Family("qwen3", "ForSequenceClassification", fields={"pad_token_id": 0}),
    ],
    "Embedding": _plain("", "bert modernbert mpnet nomic_bert qwen3 xlm-roberta"),
}


def family(model_type):
    return next(f for families in TABLE.values() for f in families if f.model_type == model_type)


def markdown():
    lines = ["| Kind | `model_type` |", "|---|---|"]
    for kind, families in TABLE.items():
        names = (
            f"{f.model_type} (not `{'`, `'.join(f.excluded)}`)" if f.excluded else f.model_type
            for f in sorted(families, key=lambda f: f.model_type)
        )
        lines.append(f"| {kind} | {', '.join(names)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown())
