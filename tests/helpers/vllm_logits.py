"""Start vLLM on a model in bf16 with an fp32 head, and print the dtype of its logits."""

import sys
from pathlib import Path

import torch

from verbatim.model_files import load_config
from verbatim.ranks import Ranks
from verbatim.sampling.engine import EngineConfig
from verbatim.sampling.vllm_engine import VllmEngine

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    engine = VllmEngine(
        EngineConfig(folder, torch.bfloat16, 64, [0], [], cpu_kv_cache_gib=0.05, fp32_head=True), Ranks()
    )
    hidden = torch.ones(1, load_config(folder).get_text_config().hidden_size, dtype=torch.bfloat16)
    print("logits:", engine.llm.apply_model(lambda model: model.compute_logits(hidden))[0].dtype)
    engine.close()
