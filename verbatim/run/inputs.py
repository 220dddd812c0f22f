"""What goes into a run, as far as it can be had without loading weights: its models, template and data record."""

import argparse
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

from verbatim.console import say
from verbatim.data.split import DataRecord
from verbatim.data.tasks import as_list
from verbatim.hardware import compute_dtype
from verbatim.loading import in_start_folder
from verbatim.model_files import ModelSource, Revision, load_config, load_tokenizer
from verbatim.ranks import Ranks
from verbatim.run.limits import context_tokens
from verbatim.run.record import TEMPLATE_FILE, Record, trained_questions
from verbatim.run.shared_flags import ADAM_BETAS, ADAM_EPS
from verbatim.stored_weights import StoredLayout
from verbatim.training.policy import check_trainable
from verbatim.training.sequence_parallel import check_size
from verbatim.training.sharding import ModelConfig
from verbatim.user_error import UserError


class Inputs:
    """`saved` is the run that is resumed, exported or scored. `template_class` is `ChatTemplate`, which lies above."""

    def __init__(
        self, args: argparse.Namespace, ranks: Ranks, template_class: Any, saved: Record | None, model: str
    ) -> None:
        self.args = args
        self.ranks = ranks
        self.saved = saved
        self.models: dict[str, ModelSource] = {}  # by the flag that names each
        self.model_folder = self.fetch_model("model", model).folder
        self._template_class = template_class

    def fetch_model(self, flag: str, name: str, weights: bool = True) -> ModelSource:
        """The model that a flag names, at the revision that the run began with."""
        is_same = self.saved and self.saved.flags.get(flag) == name
        commit = self.saved.revision(flag).commit if self.saved and is_same else None
        self.models[flag] = ModelSource.fetch(self.ranks, name, commit, weights)
        # Only a reward model is loaded in a way that applies an adapter.
        if flag != "reward_model" and (self.models[flag].folder / "adapter_config.json").exists():
            raise UserError(
                f"{name} holds a LoRA adapter (adapter_config.json) beside its weights, and it would be left out. "
                "Merge it with peft's merge_and_unload and save that in a new folder, or move the adapter's files away."
            )
        return self.models[flag]

    def checked_revision(self, flag: str, reader: str | None) -> Revision:
        """A model's revision, which must be the saved run's if `reader` names a part that reads its weights."""
        model = self.models[flag]
        revision = model.revision(self.ranks)
        if not self.saved or not self.saved.revision(flag).has_other_weights(revision):
            return revision
        if flag == "model" and not reader:
            layout = StoredLayout(model.folder)
            if layout.carried or layout.stored_twice or self.saved.revision(flag).has_other_names(revision):
                reader = "the export, which takes from them what checkpoints lack,"
        change = f"{model.name} holds other weights than the run began with"
        if reader:
            raise UserError(f"{change}, and {reader} depends on them. Restore them, or start a new run.")
        say(f"warning: {change}. The checkpoint replaces all of them.")
        return self.saved.revision(flag)

    @cached_property
    def dtype(self) -> Any:
        return compute_dtype(self.args.dtype)

    @cached_property
    def fp32_head(self) -> bool:
        """Whether sampler and trainer take the logits in fp32 from a model that computes in less."""
        if self.dtype.itemsize == 4:
            return False
        if self.args.head_dtype == "auto":
            return self.ranks.device.type == "cuda"
        return self.args.head_dtype == "float32"

    @cached_property
    def template(self) -> Any:
        with in_start_folder():
            return self._template_class.from_flags(self.args, self.model_folder)

    def use_template_of(self, saved: Record) -> None:
        """Take the template from the record, since its file may have been edited or removed since."""
        # The record holds one template, and a model that has a second one for tools needs both.
        has_named_templates = isinstance(load_tokenizer(self.model_folder).chat_template, dict)
        if not saved.template or (has_named_templates and not saved.flags["chat_template"]):
            return
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, TEMPLATE_FILE)
            file.write_text(saved.template, encoding="utf-8")
            flags = argparse.Namespace(**vars(self.args) | {"chat_template": str(file)})
            self.template = self._template_class.from_flags(flags, self.model_folder)
        self.template.name = "the run's template"

    @cached_property
    def max_context_tokens(self) -> int:
        return context_tokens(self.args, self.model_folder, self.saved)

    @cached_property
    @in_start_folder()
    def data_record(self) -> DataRecord:
        inherited = trained_questions(self.model_folder)
        if not self.saved:
            return DataRecord(inherited=inherited)
        sources = {"--data": as_list(self.saved.flags["data"]), "--eval-data": as_list(self.saved.flags["eval_data"])}
        return DataRecord(self.saved.data, sources, trained_questions(self.saved.folder), inherited)

    def model_config(self, make_optimizer: Any) -> ModelConfig:
        """How the trainer holds --model. It refuses a model that the trainer cannot run, or cannot split."""
        args = self.args
        for flag in self.models.keys() - {"reward_model"}:
            check_trainable(self.models[flag].folder)
            check_size(args.sequence_parallel, load_config(self.models[flag].folder), self.ranks.count)
        adam_settings: dict[str, Any] = {}  # Without a flag, an optimizer keeps what `make_optimizer` has given it.
        if list(args.adam_betas) != ADAM_BETAS:
            adam_settings["betas"] = tuple(args.adam_betas)
        if args.adam_eps != ADAM_EPS:
            adam_settings["eps"] = args.adam_eps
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
            adam_settings=adam_settings,
            fp32_head=self.fp32_head,
        )
