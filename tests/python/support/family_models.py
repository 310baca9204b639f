"""A tiny model of any family, made by shrinking the sizes in Transformers' default config."""

import torch
import transformers
from tiny_models import VOCABULARY, random_tokens
from transformers import AutoConfig

PLACEHOLDER = VOCABULARY - 1

_SIZES = {
    32: "hidden_size d_model n_embd embed_dim dim out_hidden_size embedding_size "
    "word_embed_proj_dim projection_dim lru_width vision_output_dim projector_input_dim "
    "projector_output_dim pooler_hidden_size moe_latent_size output_hidden_size",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size ffn_hidden_size "
    "projector_hidden_size",
    16: "head_dim d_kv global_head_dim moe_intermediate_size shared_expert_intermediate_size "
    "q_lora_rank kv_lora_rank v_head_dim linear_key_head_dim linear_value_head_dim "
    "mamba_chunk_size chunk_size moe_shared_expert_intermediate_size num_position_embeddings",
    8: "qk_rope_head_dim qk_nope_head_dim mamba_d_state state_size ssm_state_size rotary_dim "
    "hidden_size_per_layer_input",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers "
    "num_decoder_layers num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads "
    "num_experts_per_tok encoder_num_hidden_layers decoder_num_hidden_layers "
    "encoder_num_attention_heads decoder_num_attention_heads",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups",
    64: "max_position_embeddings n_positions max_target_positions",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_PLACEHOLDERS = ("image_token_id", "image_token_index", "audio_token_id", "audio_token_index")


def tiny_config(model_type, **fields):
    """A dictionary among `fields` changes the part of that name."""
    return AutoConfig.for_model(model_type, **_shrunk(AutoConfig.for_model(model_type), fields))


def _shrunk(config, overrides):
    fields = {}
    for name, value in vars(config).items():
        if name in config.sub_configs and value is not None:
            own = _shrunk(value, overrides.get(name) or {})
            fields[name] = {"model_type": value.model_type, **own} if value.model_type else own
        elif name in _SIZE_OF and type(value) is int:
            fields[name] = _SIZE_OF[name]
        elif name in _PLACEHOLDERS:
            fields[name] = PLACEHOLDER
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            fields[name] = {"pad_token_id": 0, "bos_token_id": 1}.get(name, 2)
        elif name in ("initializer_range", "init_std"):
            fields[name] = 0.1
    fields |= {k: v for k, v in overrides.items() if k not in fields or k not in config.sub_configs}
    return fields | {name: None for name, value in overrides.items() if value is None}


def tiny_model(model_type, task="ForCausalLM", **fields):
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModel{task}")
    model = auto.from_config(tiny_config(model_type, **fields), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        # Some biases, projections and gates start at zero, which would hide what they pass on.
        if name.endswith(".bias") or not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def text_rows(_model, rows):
    return [{"input_ids": row} for row in random_tokens(rows).split(1)]


def translation_rows(_model, rows):
    tokens = random_tokens(rows, 11).split(1)
    return [{"input_ids": row[:, :7], "decoder_input_ids": row[:, 7:]} for row in tokens]


def speech_rows(name, *shape):
    def make(model, rows):
        tokens = random_tokens(rows, 4).split(1)
        decoded = [{"decoder_input_ids": row} if model.can_generate() else {} for row in tokens]
        return [{name: torch.randn(1, *shape), **each} for each in decoded]

    return make


def prompt_rows(placeholders, *typed, **inputs):
    """Each row has one image or clip. A tuple among `inputs` is the shape of random values."""

    def make(_model, rows):
        tokens = random_tokens(rows, placeholders + 6).clamp(max=PLACEHOLDER - 1)
        tokens[:, 2 : 2 + placeholders] = PLACEHOLDER
        return [
            {"input_ids": row}
            | {name: (row == PLACEHOLDER).long() for name in typed}
            | {
                name: torch.randn(value) if isinstance(value, tuple) else torch.tensor(value)
                for name, value in inputs.items()
            }
            for row in tokens.split(1)
        ]

    return make


def as_batch(rows, device="cpu"):
    return {name: torch.cat([row[name] for row in rows]).to(device) for name in rows[0]}
