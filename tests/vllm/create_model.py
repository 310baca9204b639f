"""Runs in vLLM's environment. Builds a model from its config alone, with no engine."""

import sys

from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.model_loader import get_model_loader

folder = sys.argv[1]
options = {"dtype": "float16", "skip_tokenizer_init": True, "language_model_only": True}
config = EngineArgs(folder, **options).create_engine_config()
with set_current_vllm_config(config):
    init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
    initialize_model_parallel(backend="gloo")
    model = get_model_loader(config.load_config).create_model(config, config.model_config)
for name, module in model.named_modules():
    if hasattr(module, "do_not_compile"):
        print("KEY", name, module.vllm_config.compile_factors().get("additional"))
