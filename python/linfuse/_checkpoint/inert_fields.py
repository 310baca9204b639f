"""The fields of quantisation configs that don't bear on what the stored tensors compute."""

# How the codes were found, which is all in the codes by now.
_CALIBRATION = (
    *("dataset", "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs"),
    *("damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "mse"),
    *("act_group_aware", "gptaq", "foem", "hessian", "fallback", "failsafe", "smooth", "smoother"),
    *("v2", "v2_alpha", "module_name_preceding_first_block"),
)
# AutoRound's, which it keeps when it writes GPTQ's or AWQ's layout.
_AUTO_ROUND = (
    *("autoround_version", "provider", "iters", "lr", "minmax_lr", "nsamples", "n_samples"),
    *("seqlen", "train_bs", "gradient_accumulate_steps", "amp", "low_gpu_mem_usage", "scale_dtype"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "use_quant_input"),
    # These four say nothing unless act_bits is under 16.
    *("act_data_type", "act_dynamic", "act_group_size", "act_sym"),
    *("static_kv_dtype", "static_kv_granularity"),
    *("static_attention_dtype", "static_attention_granularity"),
)
# Which layers were quantised. Their tensors show that.
_COVERAGE = (
    *("lm_head", "block_name_to_quantize", "modules_in_block_to_quantize"),
    *("to_quant_block_names", "quant_block_list", "supported_types"),
)
# Which kernels another library should run.
_KERNELS = (
    *("backend", "use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16"),
    *("max_input_length", "do_fuse", "fuse_max_seq_len", "modules_to_fuse"),
)
# GPTQModel defines `meta` as the place for notes, and reads from it only how to quantise.
_NOTES = ("meta", "model_name_or_path", "model_file_base_name", "transformers_version")

# The cache stays unquantised, which only leaves out a rounding.
_KV_CACHE = (
    *("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quantized_layers"),
    *("kv_cache_schema_version", "kv_cache_deployment_supported"),
)

# GPTQModel writes all of its methods with one config, and Transformers' for AWQ extends GPTQ's.
GPTQ_FAMILY = frozenset((*_CALIBRATION, *_AUTO_ROUND, *_COVERAGE, *_KERNELS, *_NOTES))

# The tensors show which modules were converted, and `dequantize` is an option of loading.
NATIVE_FP8 = frozenset(("modules_to_convert", "ignore_patterns", "dequantize", *_KV_CACHE))

# config_groups repeats quant_algo for other libraries.
MODELOPT = frozenset(("producer", "quant_library", "config_groups", *_KV_CACHE))

COMPRESSED_TENSORS = frozenset(
    (
        *("version", "quantization_status", "global_compression_ratio"),
        *("run_compressed", "dequantize", "use_optimized_inference", *_KV_CACHE),
    )
)
# With dense storage, they only describe the zeros among the weights.
COMPRESSED_SPARSITY = frozenset(
    ("targets", "ignore", "global_sparsity", "sparsity_structure", "registry_requires_subclass")
)
COMPRESSED_NUMBERS = frozenset(("observer", "observer_kwargs", "zp_dtype"))

# Each layer's tensors show these, or they choose how bitsandbytes' own kernels compute.
BITSANDBYTES = frozenset(
    (
        *("load_in_4bit", "_load_in_4bit", "bnb_4bit_use_double_quant", "bnb_4bit_quant_storage"),
        *("bnb_4bit_compute_dtype", "llm_int8_skip_modules", "llm_int8_threshold"),
        *("llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight"),
    )
)
