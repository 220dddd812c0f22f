"""The modules and names of earlier releases. Each still gives the very object that it has become.

Importing this file turns them on. Importing `verbatim` or `envs` does that, and so does the .pth file beside this one,
which every way of installing puts where Python runs it as it starts. So this file imports next to nothing.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Each module of today, with the earlier ones that import as it.
_EARLIER_MODULES = {
    "envs.base": "envs.agent",
    "envs.multiply": "envs.products",
    "envs.reward_function": "envs.reward_arguments envs.reward_scorer",
    "rollout": "collector",
    "train_grpo": "algorithm_flags",
    "verbatim.agents": "verbatim.sampling.agents",
    "verbatim.agents.chat_api": "verbatim.sampling.agents.calls verbatim.sampling.agents.chat_api",
    "verbatim.agents.play": (
        "verbatim.sampling.agents.play verbatim.sampling.agents.record verbatim.sampling.agents.session"
    ),
    "verbatim.agents.responses_api": "verbatim.sampling.agents.responses_api",
    "verbatim.agents.server": "verbatim.sampling.agents.line verbatim.sampling.agents.server",
    "verbatim.check": (
        "verbatim.sampling.receipt verbatim.sampling.sync_check verbatim.stamp verbatim.training.checks "
        "verbatim.training.context_check"
    ),
    "verbatim.compact": "verbatim.compact_ids verbatim.compact_turns verbatim.garbage",
    "verbatim.console": "verbatim.sampling.debugger verbatim.sampling.progress",
    "verbatim.data.answers": "envs.answers envs.math_compare envs.numbers envs.numerals",
    "verbatim.data.files": "envs.data envs.text_files",
    "verbatim.data.rows": "envs.columns envs.image_rows envs.messages",
    "verbatim.data.supervised": (
        "conversations verbatim.templates.conversations verbatim.templates.examples verbatim.templates.loss_masks"
    ),
    "verbatim.data.tasks": "envs.mixing envs.split envs.task_sets envs.tasks",
    "verbatim.hardware": "hardware",
    "verbatim.images.pictures": "envs.pictures",
    "verbatim.images.processor": "verbatim.image_processor verbatim.sampling.vllm_images verbatim.templates.images",
    "verbatim.images.tower": "verbatim.training.image_batches verbatim.vision",
    "verbatim.model_files": "model_files verbatim.model_checks verbatim.model_revision verbatim.multimodal",
    "verbatim.ranks": "ranks",
    "verbatim.run.folder": "run_folder verbatim.atomic verbatim.run.changes verbatim.step_files",
    "verbatim.run.log": "run_log verbatim.run.spread verbatim.run.wandb_log wandb_log",
    "verbatim.run.metrics": "episode_metrics verbatim.run.ties",
    "verbatim.run.shared_flags": "shared_flags verbatim.run.flag_words",
    "verbatim.sampling.collector": "verbatim.sampling.announcement verbatim.sampling.trial",
    "verbatim.sampling.conversation": "verbatim.sampling.raw_prompts",
    "verbatim.sampling.engine": (
        "engine verbatim.sampling.engine_base verbatim.sampling.handover verbatim.sampling.stop_strings"
    ),
    "verbatim.sampling.group_rewards": "envs.group_scoring",
    "verbatim.sampling.partial_rollouts": "verbatim.sampling.pausing",
    "verbatim.sampling.reward_model": "reward_model",
    "verbatim.sampling.scheduler": "verbatim.defaults",
    "verbatim.sampling.vllm_engine": "verbatim.sampling.vllm_weights",
    "verbatim.sampling.vllm_start": "verbatim.sampling.vllm_options",
    "verbatim.templates.call_probe": "verbatim.templates.call_forms",
    "verbatim.templates.derived_parser": "verbatim.templates.round_trip",
    "verbatim.templates.inspector": "template_report",
    "verbatim.templates.message_forms": (
        "message_forms verbatim.templates.refused_replies verbatim.templates.reply_text"
    ),
    "verbatim.templates.probe": "template_probe",
    "verbatim.templates.probe_messages": "verbatim.templates.markup",
    "verbatim.templates.renderer": "verbatim.templates.appending verbatim.templates.rendered",
    "verbatim.templates.reply_parser": "reply_parser verbatim.templates.literals verbatim.templates.tagged_arguments",
    "verbatim.templates.text_codec": "text_codec verbatim.templates.piece_encoder",
    "verbatim.training.heads": "heads",
    "verbatim.training.lora": "lora",
    "verbatim.training.policy": "policy verbatim.training.tree_probe",
    "verbatim.training.prefix_tree": "prefix_tree verbatim.training.turn_order",
    "verbatim.training.sharding": "sharding",
    "verbatim.training.token_batch": "token_batch",
    "verbatim.training.tree_attention": "tree_attention verbatim.training.flash_sinks",
    "verbatim.user_error": "user_error verbatim.signals verbatim.stopping",
    "verbatim.workers.loading": "envs.loading envs.start_folder envs.user_modules",
    "verbatim.workers.placement": "envs.alarms verbatim.sampling.pooled_env",
    "verbatim.workers.processes": "envs.pool envs.pool_server",
    "verbatim.workers.remote": "envs.remote",
    "verbatim.workers.results": "verbatim.sampling.env_values",
    "verbatim.workers.threads": (
        "env_worker envs.calls verbatim.sampling.env_loop verbatim.sampling.env_worker verbatim.sampling.interrupts"
    ),
}
_NEW_NAMES = {old: new for new, earlier in _EARLIER_MODULES.items() for old in earlier.split()}

# Names that a module of today no longer has, by the module that has them now. OLD=NEW is one that has changed.
_MOVED_NAMES = {
    "chat_template": {
        "verbatim.templates": "renderer",
        "verbatim.templates.renderer": "BUILT_IN REPLY_MARKUP SENTINEL read_template",
    },
    "checkpoint": {"verbatim.model_files": "ModelSource", "verbatim.run.folder": "commit_to_resume"},
    "envs.gsm8k": {"verbatim.data.answers": "boxed_answer"},
    "envs.reward_function": {
        "envs.reward_function": "Settings=ScoringSettings Style=SignatureStyle",
        "verbatim.workers": "calls=threads",
        "verbatim.workers.loading": "Origin=FunctionOrigin",
    },
    "episode": {"verbatim": "compact_turns=compact"},
    "rollout": {
        "envs.base": "Limits Step",
        "episode": "Context Request Turn",
        "verbatim.data.tasks": "Task content_hash",
        "verbatim.model_files": "ModelSource context_limit",
        "verbatim.run.folder": "RunFolder commit_to_resume data_record",
        "verbatim.run.metrics": "summarise_evaluation",
        "verbatim.sampling.collector": "Collector TRIAL_FAILURES TRIAL_TASKS announce try_tasks",
        "verbatim.sampling.conversation": "MAX_OBSERVATION_CHARS joined_text raw_text refuse_rendered",
        "verbatim.sampling.group_rewards": "score_group",
        "verbatim.sampling.sampler": "Sampler",
        "verbatim.sampling.scheduler": "CLOSE_GRACE_SECONDS FinishGroup MAX_RUNNING_EPISODES POLL_SECONDS StartPlay",
        "verbatim.user_error": "Interrupted RolloutFailed",
        "verbatim.workers.loading": "in_start_folder",
        "verbatim.workers.placement": "placed=in_thread_or_process",
        "verbatim.workers.results": "EnvTimeout checked_messages",
    },
    "train_grpo": {"checkpoint": "Checkpoints", "verbatim.sampling.collector": "Collector"},
    "train_sft": {"checkpoint": "Checkpoints", "verbatim.model_files": "ModelSource context_limit"},
    "update": {"verbatim.released": "TokenLoss"},
    "verbatim.agents.play": {
        "verbatim.agents.play": "Record=CallHistory Session=AgentSession",
        "verbatim.agents.server": "Asked=PendingCall Line=CallQueue",
        "verbatim.released": "Settings",
    },
    "verbatim.agents.server": {
        "verbatim.agents.server": "Asked=PendingCall Line=CallQueue",
        "verbatim.workers.threads": "Call=EnvCall",
    },
    "verbatim.check": {
        "verbatim.check": "Fault=TurnFault Receipt=WeightFingerprints sync=checked_sync",
        "verbatim.sampling.engine": "Engine Weights",
        "verbatim.training.policy": "Scores",
    },
    "verbatim.console": {"verbatim.sampling.scheduler": "Scheduler"},
    "verbatim.data.rows": {
        "verbatim.data.files": "RowPath with_folder",
        "verbatim.data.rows": "placed=with_images_at_marks",
        "verbatim.images.pictures": "with_stored_images",
    },
    "verbatim.data.supervised": {"verbatim.data": "examples=supervised"},
    "verbatim.data.tasks": {"envs.prompts": "Prompts"},
    "verbatim.images.processor": {
        "verbatim.images.processor": "encode=encode_with_images",
        "verbatim.sampling.engine": "EngineConfig",
    },
    "verbatim.run.folder": {"verbatim.run": "changes=folder"},
    "verbatim.run.shared_flags": {"verbatim.run": "flag_words=shared_flags"},
    "verbatim.sampling.engine": {
        "verbatim": "sync_check=check",
        "verbatim.check": "Receipt=WeightFingerprints",
        "verbatim.sampling.collector": "ENGINES choose_engine",
        "verbatim.sampling.transformers_engine": "TransformersEngine",
        "verbatim.sampling.vllm_engine": "VllmEngine",
        "verbatim.sampling.vllm_start": "check_kwargs",
        "verbatim.user_error": "UserError",
    },
    "verbatim.sampling.group_rewards": {
        "envs.base": "Message Step",
        "episode": "Turn",
        "verbatim.released": "Reader",
        "verbatim.templates.text_codec": "TextCodec",
        "verbatim.workers.results": "EnvTimeout checked_step describe_failure",
    },
    "verbatim.sampling.partial_rollouts": {"verbatim.sampling.sampler": "Share=RankEpisodes"},
    "verbatim.sampling.sampler": {"verbatim.sampling.sampler": "Share=RankEpisodes"},
    "verbatim.sampling.scheduler": {
        "verbatim.sampling.scheduler": "Counts=RolloutCounts",
        "verbatim.user_error": "UserError",
        "verbatim.workers.results": "describe_failure is_env_failure",
    },
    "verbatim.sampling.transformers_engine": {"verbatim.check": "Receipt=WeightFingerprints"},
    "verbatim.sampling.vllm_engine": {"verbatim.check": "Receipt=WeightFingerprints"},
    "verbatim.templates.derived_parser": {"verbatim.templates": "probe_messages"},
    "verbatim.templates.inspector": {"envs.base": "Reply", "verbatim.templates.probe": "Probe"},
    "verbatim.templates.probe": {"verbatim.templates.probe_messages": "ARGUMENTS CALL REASONING_FIELDS"},
    "verbatim.training.policy": {
        "verbatim": "multimodal=model_files",
        "verbatim.check": "Fault=TurnFault",
        "verbatim.training": "tree_probe=policy",
    },
    "verbatim.training.teacher": {"verbatim.check": "Fault=TurnFault"},
    "verbatim.user_error": {"episode": "Episode"},
    "verbatim.workers.loading": {
        "envs.reward_function": "Scorer env_of_scorers",
        "verbatim.workers.loading": "Origin=FunctionOrigin",
    },
    "verbatim.workers.placement": {
        "verbatim.workers.loading": "Origin=FunctionOrigin",
        "verbatim.workers.placement": "Job=FunctionJob placed=in_thread_or_process",
        "verbatim.workers.threads": "Call=EnvCall",
    },
    "verbatim.workers.processes": {"verbatim.workers": "calls=threads", "verbatim.workers.threads": "Call=EnvCall"},
    "verbatim.workers.threads": {"envs.tools": "call_from_async in_worker", "verbatim.workers.threads": "Call=EnvCall"},
}
_ROOT = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))


def find(place: str) -> "Any":
    """What lies at "module:name". It is for old calls that do not pass in what today's callers do."""
    module, _, name = place.partition(":")
    return getattr(__import__(module, fromlist=[name]), name)


def look_up(module: str, name: str) -> "Any":
    """A name that `module` once had. It raises AttributeError for any other."""
    dotted = f"{module}.{name}"
    if dotted in _NEW_NAMES or dotted == "envs.reward_function":  # Importing a package once brought these with it.
        return import_module(dotted)
    places = {}
    for home, names in _MOVED_NAMES.get(module, {}).items():
        for entry in names.split():
            old, _, new = entry.partition("=")
            places[old] = f"{home}:{new or old}"
    if name == "__all__":  # `from module import *` asks for it.
        return [*(own for own in vars(sys.modules[module]) if not own.startswith("_")), *places]
    if name not in places:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return find(places[name])


def _offer_moved_names(module: ModuleType) -> None:
    vars(module)["__getattr__"] = lambda name: look_up(module.__name__, name)


def _is_ours(name: str, file: str | None) -> bool:
    """Another program in this environment may have an update.py of its own."""
    return file is not None and os.path.realpath(file) == os.path.join(_ROOT, *name.split(".")) + ".py"


class _LoaderWithMovedNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _offer_moved_names(module)


class _OldNameFinder:
    """It gives the last answer: any real module of an old name, such as a user's own engine.py, wins."""

    def find_spec(self, name: str, path: list[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name in _MOVED_NAMES:
            spec = self._real_spec(name, path)
            if spec and spec.origin and _is_ours(name, spec.origin):
                spec.loader = _LoaderWithMovedNames(name, spec.origin)
            return spec
        if name not in _NEW_NAMES:
            return None
        # Under the old name of a package, Python would load a second copy of a file that lies in the new one.
        spec = None if name.rpartition(".")[0] in _NEW_NAMES else self._real_spec(name, path)
        return spec or ModuleSpec(name, self)  # type: ignore[arg-type]

    def _real_spec(self, name: str, path: list[str] | None) -> ModuleSpec | None:
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path)
            # A plain folder, such as a saved reward_model/, has no loader. It must not hide a module.
            if spec is not None and spec.loader is not None:
                return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python make an empty module, which `exec_module` then replaces."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_NEW_NAMES[module.__name__])


# The finder stands first, since Python would take a plain folder before it asked a later one. It replaces the finder
# that the .pth file made, which may be that of another clone.
sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__name__ != _OldNameFinder.__name__]
sys.meta_path.insert(0, _OldNameFinder())  # type: ignore[arg-type]
for _name in _MOVED_NAMES.keys() & sys.modules.keys():  # These were under way before there was a finder.
    if _is_ours(_name, vars(sys.modules[_name]).get("__file__")):
        _offer_moved_names(sys.modules[_name])
