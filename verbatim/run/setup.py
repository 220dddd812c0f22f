"""What every script works out from its flags before any weights load."""

import argparse
from collections.abc import Collection
from functools import cached_property
from typing import Any

from verbatim.data.tasks import DataRecord
from verbatim.hardware import compute_dtype
from verbatim.loading import in_start_folder
from verbatim.model_files import ModelSource, context_limit, load_config
from verbatim.ranks import Ranks
from verbatim.run.folder import RunFolder, commit_to_resume, data_record
from verbatim.training.sequence_parallel import check_size
from verbatim.training.sharding import ModelConfig
from verbatim.user_error import UserError


class Setup:
    """A run's ranks, models and chat template. `template_class` is `ChatTemplate`, which lies above this package."""

    def __init__(
        self, args: argparse.Namespace, ranks: Ranks, model: str, template_class: Any, sequence_parallel: int = 1
    ) -> None:
        self.args = args
        self.ranks = ranks
        self.models: dict[str, ModelSource] = {}  # by the flag that names each
        self._template_class = template_class
        self._sequence_parallel = sequence_parallel
        self.model_folder = self.fetch_model("model", model).folder

    def fetch_model(self, flag: str, name: str, weights: bool = True) -> ModelSource:
        """The model that a flag names, at the revision that the run began with."""
        commit = commit_to_resume(self.args.out, flag, name)
        self.models[flag] = ModelSource.fetch(self.ranks, name, commit, weights)
        # Only a reward model is loaded in a way that applies an adapter.
        if flag != "reward_model" and (self.models[flag].folder / "adapter_config.json").exists():
            raise UserError(
                f"{name} holds a LoRA adapter (adapter_config.json) beside its weights, and it would be left out. "
                "Merge it with peft's merge_and_unload and save that in a new folder, or move the adapter's files away."
            )
        if flag != "reward_model" and self._sequence_parallel > 1:
            check_size(self._sequence_parallel, load_config(self.models[flag].folder), self.ranks.count)
        return self.models[flag]

    @cached_property
    def dtype(self) -> Any:
        return compute_dtype(self.args.dtype)

    @cached_property
    def template(self) -> Any:
        with in_start_folder():
            return self._template_class.from_flags(self.args, self.model_folder)

    @cached_property
    def max_context_tokens(self) -> int:
        return context_limit(self.model_folder, self.args.max_context_tokens)

    @cached_property
    def data_record(self) -> DataRecord:
        return data_record(self.args)

    def model_config(self, make_optimizer: Any) -> ModelConfig:
        args = self.args
        return ModelConfig(
            folder=self.model_folder,
            dtype=self.dtype,
            micro_batch_tokens=args.micro_batch_tokens,
            activation_checkpointing=args.activation_checkpointing,
            hybrid_shard=args.hybrid_shard,
            processor_kwargs=args.processor_kwargs,
            sequence_parallel=args.sequence_parallel,
            offload_optimizer=args.offload_optimizer,
            make_optimizer=make_optimizer,
        )

    def claim_folder(self, script: str, need_critic: Collection[str] = ()) -> RunFolder:
        """Lock --out, and check that any run in it is this one. Call it once the data has been read."""
        data = None if script == "rollout" else self.data_record.as_json()  # An evaluation is never resumed.
        folder = RunFolder(self.args, self.ranks, script, self.template.source, self.models, data, need_critic)
        if data:
            folder.trained_questions = self.data_record.trained
        return folder
