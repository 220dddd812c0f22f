"""The engines and the trainer's settings, wired as the scripts wire them."""

import update
from verbatim.sampling.transformers_engine import TransformersEngine
from verbatim.sampling.vllm_engine import VllmEngine
from verbatim.training.sharding import ModelConfig

ENGINES = {"vllm": VllmEngine, "transformers": TransformersEngine}


def model_config(*arguments, **settings):
    return ModelConfig(*arguments, make_optimizer=update.make_optimizer, **settings)
