"""The flags that several scripts take. Nothing heavy is imported here, so that --help answers at once.

A flag declares its `kind` where it is added. Without one, it decides what is learned.
"""

import argparse
import ast
import enum
import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from verbatim.console import say
from verbatim.data.tasks import as_list
from verbatim.loading import BUILT_IN
from verbatim.redaction import hidden, without_secrets
from verbatim.sampling.conversation import DEFAULT_AGENT_CALLS, DEFAULT_TURNS, MAX_RUNNING_EPISODES
from verbatim.templates.reply_parser import TOOL_FORMATS
from verbatim.user_error import UserError

# This is only compared with, and `inf` is how a user lifts the limit.
_MAY_BE_INFINITE = {"max_logprob_gap"}

ADAM_BETAS = [0.9, 0.999]  # These two are torch's defaults.
ADAM_EPS = 1e-8
EXPORT_DTYPES = ["float32", "bfloat16", "float16"]


class Kind(enum.Flag):
    """What a flag decides, and so what a resume, a scoring and the report make of a change to it."""

    FREE = 0  # How fast or how visibly a run goes.
    LEARNS = enum.auto()  # What is learned. A resume changes it only with --allow-changes.
    MEASURES = enum.auto()  # What an evaluation measures. Those before and after a change cannot be compared.
    LENGTH = enum.auto()  # When the run ends.
    MEMORY = enum.auto()  # The plan chooses it at each start, unless the user has given it.
    ONE_START = enum.auto()  # No later start takes it over.
    BOTH = LEARNS | MEASURES
    DECIDES_RESULT = LEARNS | MEASURES | LENGTH


class ParsedFlags(argparse.Namespace):
    """A script's flags. The attributes below say where they came from, and `vars` leaves those out."""

    __slots__ = ("cleared", "defaults", "given", "inherited", "kinds", "types")

    given: set[str]  # The user typed these, now or at an earlier start.
    inherited: set[str]  # Those of them that come from an earlier start.
    cleared: set[str]  # --flag=None has sent these back to their defaults.
    defaults: dict[str, Any]  # as they are before any preset
    kinds: dict[str, Kind]
    types: dict[str, Any]  # what reads each flag's text, where that is not kept as it is


class _TakesKinds(argparse._ActionsContainer):
    def add_argument(self, *names: Any, kind: Kind = Kind.LEARNS, **settings: Any) -> Any:
        action: Any = super().add_argument(*names, **settings)
        action.kind = kind
        return action


class _Group(_TakesKinds, argparse._ArgumentGroup):
    pass


class Parser(_TakesKinds, argparse.ArgumentParser):
    def add_argument_group(self, *names: Any, **settings: Any) -> Any:
        self._action_groups.append(_Group(self, *names, **settings))
        return self._action_groups[-1]

    def group(self, title: str, description: str | None = None) -> Callable[..., Any]:
        """The function that adds a flag under this heading of --help."""
        found = next((group for group in self._action_groups if group.title == title), None)
        return (found or self.add_argument_group(title, description)).add_argument

    def put_first(self, flags: str) -> None:
        """Move these flags to the top of --help."""
        first = _Group(self, "what a first run needs")
        first._group_actions = [self._option_string_actions[flag] for flag in flags.split()]
        for group in self._action_groups:
            group._group_actions[:] = [action for action in group._group_actions if action not in first._group_actions]
        self._action_groups.insert(0, first)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        flags = ParsedFlags()
        flags.defaults = self._plain_defaults
        flags.kinds = {action.dest: getattr(action, "kind", Kind.LEARNS) for action in self._actions}
        flags.types = {action.dest: action.type for action in self._actions if action.type}
        already_shown = set(self._notes)  # A preset takes a second parse.
        try:
            words = with_files_read([*map(str, sys.argv[1:] if args is None else args)], self._option_string_actions)
        except ValueError as error:
            self.error(str(error))
        words, cleared = in_usual_spelling(words, self._option_string_actions)
        super().parse_args(words, flags)
        flags.cleared = {name for name, value in cleared.items() if value is None}
        vars(flags).update(cleared | {name: self.get_default(name) for name in flags.cleared})
        hidden(vars(flags))  # From here on, nothing that is printed shows a secret.
        place_trial(flags)
        self._refuse_non_finite(flags)
        for note in sorted(self._notes - already_shown):
            say(f"note: {note}")
        named = [self._option_string_actions.get(word.partition("=")[0]) for word in words]
        flags.given = ({action.dest for action in named if action} | set(cleared)) - flags.cleared
        flags.inherited = set()
        return flags

    @cached_property
    def _notes(self) -> set[str]:
        return set()

    def format_help(self) -> str:
        needed = [str(action.metavar or action.dest) for action in self._actions if not action.option_strings]
        self.usage = " ".join(["%(prog)s", *needed, "[flags]"])
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {without_secrets(message)} (see --help)\n")

    def _refuse_non_finite(self, parsed: argparse.Namespace) -> None:
        """Refuse inf and nan in every flag, whatever its type, and so also in those that a fork adds."""
        for name, value in vars(parsed).items():
            if is_finite(value) or value is self.get_default(name):
                continue
            if name in _MAY_BE_INFINITE and value == math.inf:
                continue
            self.error(f"argument --{name.replace('_', '-')}: numbers must be finite, not {value}")

    @cached_property
    def _plain_defaults(self) -> dict[str, Any]:
        """The defaults as the first parse finds them, before a preset replaces some."""
        return {action.dest: action.default for action in self._actions}


class Formatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    def _get_default_metavar_for_optional(self, action: argparse.Action) -> str:
        type_name = getattr(action.type, "__name__", "")
        return {"int": "N", "float": "X"}.get(type_name, "TEXT")

    def _get_help_string(self, action: argparse.Action) -> str | None:
        if action.default is None:
            return action.help  # It says in words what happens without the flag.
        return super()._get_help_string(action)


def make_parser(description: str | None) -> Parser:
    parser = Parser(
        description=description,
        epilog="@FILE reads flags from a file, as they would be typed here. In it, # starts a comment.",
        formatter_class=Formatter,
        allow_abbrev=False,
    )
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # Before Python 3.14, -1e-05 is taken for a flag.
    return parser


# ---- The values that flags take ----


def is_finite(value: Any) -> bool:
    """Whether a flag's value is free of inf and nan, also inside its lists and objects."""
    if isinstance(value, dict):
        return all(is_finite(item) for item in value.values())
    if isinstance(value, list):
        return all(is_finite(item) for item in value)
    return not isinstance(value, float) or math.isfinite(value)


def _devices(text: str) -> list[float]:
    match = re.fullmatch(r"([1-9]\d*) *[x*\u00d7] *([1-9]\d*(?:\.\d+)?) *(?:g|gb|gib)?", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"give the number of GPUs and the GiB of each, such as 8x80, not {text!r}")
    return [int(match[1]), float(match[2])]


class Sources(argparse.Action):
    """Takes one source or several. A single one is stored as a string, as programs and saved runs expect."""

    def __init__(self, option_strings: list[str], dest: str, **settings: Any) -> None:
        super().__init__(option_strings, dest, nargs="+", metavar="SOURCE", **settings)

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser._notes.add(f"{flag} was given again, and only the last counts. To use several, write {flag} A B.")
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values)


def bounded(kind: type, low: float, high: float = math.inf, above: bool = False) -> Callable[[str], Any]:
    """An argparse type for numbers from `low` to `high`. With `above`, `low` itself is refused."""
    parse: Any = partial(_within, kind, low, high, above)  # Unlike a closure, it lets the flags be pickled.
    parse.__name__ = kind.__name__  # argparse names the type in its errors.
    return parse


def _within(kind: type, low: float, high: float, above: bool, text: str) -> Any:
    value = kind(text)
    if low <= value <= high and not (above and value == low):
        return value
    limits = f"above {low}" if above else f"at least {low}"
    if high < math.inf:
        limits += f" and at most {high}"
    raise argparse.ArgumentTypeError(f"must be {limits}, not {text}")


COUNT = bounded(int, 1)
COUNT_OR_ZERO = bounded(int, 0)
COUNT_OR_ALL = bounded(int, -1)
POSITIVE = bounded(float, 0, above=True)
NOT_NEGATIVE = bounded(float, 0)
FRACTION = bounded(float, 0, 1)
PROBABILITY = bounded(float, 0, 1, above=True)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = _as_python_writes_it(text)
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""must be a JSON object such as '{"name": 1}'""")
    return value


def _as_python_writes_it(text: str) -> Any:
    """The value of a Python literal, or None. A wandb sweep passes an object as its repr."""
    try:
        return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError):
        return None


def _count_or_all_checkpoints(text: str) -> int:
    if int(text) == 0:
        raise argparse.ArgumentTypeError("must be at least 1, or -1 to keep all")
    return COUNT_OR_ALL(text)


_count_or_all_checkpoints.__name__ = "int"


# ---- The flags ----


_PLAN_CHOOSES = "On GPUs, the plan chooses those that are not given, except --hybrid-shard."


# fmt: off
def add_model_flags(parser: Parser) -> None:
    add = parser.group("model")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="A model's name on the Hub, or its folder.")
    add("--dtype", choices=["auto", "bfloat16", "float32"], default="auto",
        help="The precision to compute in. auto is bfloat16 where the hardware has instructions for it.")
    add("--head-dtype", choices=["auto", "float32", "model"], default="auto",
        help="The precision of the logits, in sampler and trainer alike. float32 keeps the two closer, and model is "
             "--dtype. auto is float32 on a GPU.")


def add_template_flags(parser: Parser) -> None:
    add = parser.group("template")
    add("--chat-template", kind=Kind.BOTH, metavar="NAME_OR_FILE",
        help="A Jinja file, or one of chatml, qwen3_with_thinking and qwen3_without_thinking. "
             "If not given, the model's own template is used.")
    add("--chat-template-kwargs", kind=Kind.BOTH, type=json_object, default={}, metavar="JSON",
        help="""Variables for the template, such as '{"enable_thinking": false}'.""")
    add("--tool-format", kind=Kind.BOTH, choices=["auto", *TOOL_FORMATS], default="auto",
        help="How the model writes a tool call. auto finds that out from the template.")
    add("--processor-kwargs", kind=Kind.BOTH, type=json_object, default={}, metavar="JSON",
        help="Settings of the model's image processor, for the engine and the trainer alike.")
    add("--raw-prompts", kind=Kind.BOTH, action="store_true",
        help="Send a prompt that is a string as it is, with no chat template, as base models need.")


def add_data_flags(add: Callable[..., Any]) -> None:
    add("--data-weights", type=POSITIVE, nargs="+", metavar="X",
        help="For each source of --data, its share of the rows that are drawn. If not given, they go by size.")
    add("--skip-bad-rows", kind=Kind.FREE, action="store_true",
        help="Leave out the rows that cannot be used, and say how many there are, instead of stopping at the first.")


def add_rollout_flags(parser: Parser) -> None:
    add = parser.group("task")
    add("--env", kind=Kind.BOTH, metavar="NAME",
        help="file.py:name or package.module:name, where name is an Env class, a reward function or a list of those. "
             f"Or one of {', '.join(BUILT_IN)}. "
             "If not given, each row names its own env.")
    add("--allow-envs", kind=Kind.FREE, nargs="+", default=[], metavar="FILE",
        help='The Python files and modules that a row\'s "env_class" may name. Otherwise rows name only built-in envs.')
    add("--env-kwargs", kind=Kind.BOTH, type=json_object, default={}, metavar="JSON",
        help="Keyword arguments for the env's constructor, or for the reward functions.")
    add("--reward-weights", kind=Kind.BOTH, type=bounded(float, -1e9, 1e9), nargs="+", metavar="X",
        help="If --env names a list of reward functions, a weight for each. If not given, all are 1.")
    add("--data", action=Sources,
        help="The tasks: JSONL, JSON, CSV, TSV or Parquet files, or Hub data sets as NAME[:CONFIG[:SPLIT]].")
    add_data_flags(add)

    add = parser.group("running the envs")
    add("--env-timeout", kind=Kind.FREE, type=POSITIVE, default=600.0, metavar="SECONDS",
        help="An episode fails if one call of its env takes longer than this.")
    add("--env-processes", kind=Kind.FREE, type=COUNT_OR_ALL, default=0,
        help="Run each episode's env in a worker process, with at most this many calls at once on each rank. "
             "-1 shares out the cores. With 0, only an env that sets own_process runs there.")
    add("--max-running-episodes", kind=Kind.FREE, type=COUNT, default=MAX_RUNNING_EPISODES,
        help="The most episodes in flight on each engine. The others wait, which is no part of any timeout.")
    add("--agent-host", kind=Kind.FREE, default="127.0.0.1", metavar="ADDRESS",
        help="The address on which the endpoint for agents listens. Change it only for agents in containers or on "
             "other hosts: the endpoint has no TLS.")

    add = parser.group("reward model")
    add("--reward-model", kind=Kind.BOTH,
        help="A sequence-classification model whose score is added to the last turn's reward.")
    add("--reward-model-weight", kind=Kind.BOTH, type=bounded(float, -1e9, 1e9), default=1.0,
        help="The reward model's score is multiplied by this.")
    add("--reward-model-url", kind=Kind.FREE, nargs="+", default=[], metavar="URL",
        help="vLLM servers that run the reward model. If not given, it runs on the trainer's devices.")
    add("--reward-model-timeout", kind=Kind.FREE, type=POSITIVE, default=60.0, metavar="SECONDS",
        help="The time limit for each request to those servers.")

    add = parser.group("rollout")
    add("--retokenize", kind=Kind.BOTH, action="store_true",
        help="Render the whole history again for each turn, instead of appending to the last prompt.")
    add("--single-message", kind=Kind.BOTH, action="store_true",
        help="Keep the whole episode in one assistant message: an observation's text directly follows the reply.")
    add("--max-turns", kind=Kind.BOTH, type=COUNT,
        help="The most replies in an episode, or the most calls that an agent may make. If not given, it is the "
             f"env's own limit, or else {DEFAULT_TURNS} replies, or {DEFAULT_AGENT_CALLS} calls.")
    add("--max-turn-tokens", kind=Kind.BOTH, type=COUNT,
        help="The most sampled tokens in a reply. If not given, a reply may have all that the context leaves.")
    add("--max-context-tokens", kind=Kind.BOTH, type=bounded(int, 2),
        help="The most tokens in a prompt and its reply. If not given, it is 4096 plus --max-turn-tokens, within "
             "the model's own limit.")
    add("--temperature", kind=Kind.BOTH, type=NOT_NEGATIVE, default=1.0,
        help="The temperature for sampling.")
    add("--stop", kind=Kind.BOTH, nargs="+", action="extend", default=[],
        help="Strings that end a reply. They stay part of it.")
    add("--batched", kind=Kind.FREE, action="store_true",
        help="Wait for all episodes at each turn. This is slower, but the batches no longer depend on timing, so a "
             "run on a CPU is reproducible.")

    add = parser.group("engine")
    add("--engine", kind=Kind.FREE, choices=["auto", "vllm", "transformers"], default="auto",
        help="The library that samples the replies. auto is vllm if that is installed.")
    add("--engine-kwargs", kind=Kind.FREE, type=json_object, default={}, metavar="JSON",
        help="More arguments for vLLM's LLM class. Those that would make it sample another policy are refused.")

    add = parser.group("memory", _PLAN_CHOOSES)
    add("--tensor-parallel", kind=Kind.MEMORY, type=COUNT, default=1,
        help="The number of ranks that share one engine.")
    add("--gpu-memory-fraction", kind=Kind.MEMORY, type=PROBABILITY, default=0.5,
        help="The share of each GPU that vLLM takes while it is awake.")
    add("--cpu-kv-cache-gib", kind=Kind.FREE, type=POSITIVE, default=1.0,
        help="The size of the engine's cache on a CPU, for each rank.")

    add = parser.group("evaluation")
    add("--eval-tasks", kind=Kind.MEASURES, type=COUNT_OR_ALL, default=256,
        help="Evaluate on at most this many tasks of each set, which are the same in every run. -1 takes all.")
    add("--eval-data", kind=Kind.BOTH, action=Sources,
        help="Sets of tasks to evaluate on, each reported by its name. With --data alone, a part of that is held out.")
    add("--eval-samples", kind=Kind.FREE, type=COUNT, default=1,
        help="The number of episodes for each of those tasks. Above 1, pass@k is reported.")
    add("--eval-temperature", kind=Kind.MEASURES, type=NOT_NEGATIVE,
        help="The temperature for evaluation, where 0 is greedy. If not given, it is --temperature.")
    add("--eval-pass-reward", kind=Kind.FREE, type=float, default=1.0,
        help="An episode counts as solved if it earns at least this reward, for pass@k and the training's metrics.")
    add("--eval-top-p", kind=Kind.MEASURES, type=PROBABILITY, default=1.0,
        help="Top-p for evaluation. Training always samples from the whole distribution.")


def add_optimizer_flags(parser: Parser, lr: float) -> None:
    add = parser.group("optimizer")
    add("--lr", type=NOT_NEGATIVE, default=lr,
        help="The learning rate. LoRA needs about ten times the usual one.")
    add("--lr-warmup-steps", type=COUNT_OR_ZERO, default=0,
        help="The learning rate rises linearly over this many steps.")
    add("--lr-schedule", choices=["constant", "linear", "cosine"], default="constant",
        help="How the learning rate falls after the warm-up.")
    add("--weight-decay", type=NOT_NEGATIVE, default=0.0,
        help="AdamW's weight decay.")
    add("--adam-betas", type=bounded(float, 0, 0.999999), nargs=2, default=ADAM_BETAS, metavar=("B1", "B2"),
        help="The rates at which AdamW's two moments decay.")
    add("--adam-eps", type=POSITIVE, default=ADAM_EPS,
        help="AdamW adds this to the root of its second moment. Gradients below it give smaller steps.")
    add("--max-grad-norm", type=NOT_NEGATIVE, default=1.0,
        help="The gradient is clipped to this norm. With 0 it is never clipped.")

    add = parser.group("LoRA")
    add("--lora-rank", type=COUNT_OR_ZERO, default=0,
        help="Train LoRA adapters of this rank. With 0, all weights are trained.")
    add("--lora-alpha", type=POSITIVE, default=32.0,
        help="The adapters are scaled by this, divided by their rank.")

    add = parser.group("memory", _PLAN_CHOOSES)
    add("--micro-batch-tokens", kind=Kind.MEMORY, type=COUNT, default=4096,
        help="The most tokens in one forward pass. A longer sequence is still computed whole, and the branches of a "
             "long one may add up to half as much again.")
    add("--activation-checkpointing", kind=Kind.MEMORY, action="store_true",
        help="Save memory by computing each layer again in the backward pass.")
    add("--sequence-parallel", kind=Kind.MEMORY, type=COUNT, default=1, metavar="N",
        help="N neighbouring ranks share each micro-batch, so that each holds an Nth of a long sequence.")
    add("--offload-optimizer", kind=Kind.MEMORY, action="store_true",
        help="Keep AdamW's moments on the host, and bring them to the device for one weight at a time.")
    add("--plan", kind=Kind.ONE_START, type=_devices, metavar="GPUSxGIB",
        help="Such as 8x80. Print what the run needs on 8 GPUs of 80 GiB. Exit with 0 if it fits, with 1 if it does "
             "not or a start would refuse the flags, and with 2 if the model cannot be counted.")
    add("--hybrid-shard", kind=Kind.FREE, action="store_true",
        help="Shard the model within each node, and replicate it across nodes.")


def add_run_flags(parser: Parser) -> None:
    add = parser.group("run")
    add("--out", kind=Kind.ONE_START, metavar="FOLDER",
        help="The run's folder. A run that is already there is resumed, with its own flags as the defaults. "
             "If not given, a new one is made under runs/.")
    add("--steps", kind=Kind.LENGTH, type=COUNT, default=100,
        help="The number of steps in all. A larger number extends a finished run.")
    add("--seed", type=COUNT_OR_ZERO, default=0,
        help="The seed for the order of the data, and for sampling.")
    add("--allow-changes", kind=Kind.ONE_START, action="store_true",
        help="Resume although flags that decide what is learned have changed, such as --lr or --data. "
             "The weights, the optimizer and the step are kept, and config.json records each change.")

    add = parser.group("checkpoints and the export")
    add("--save-every", kind=Kind.FREE, type=COUNT_OR_ZERO, default=20,
        help="The number of steps between checkpoints. A run also saves when it ends or is stopped, even with 0.")
    add("--keep-checkpoints", kind=Kind.FREE, type=_count_or_all_checkpoints, default=2,
        help="How many of the newest checkpoints to keep. -1 keeps all.")
    add("--keep-best", kind=Kind.FREE, action="store_true",
        help="Also save and keep the checkpoint with the best evaluation so far.")
    add("--export-dtype", kind=Kind.FREE, choices=EXPORT_DTYPES, default="float32",
        help="The precision of the run's model/. The other two halve its size, and round a small update away.")

    add = parser.group("evaluation")
    add("--eval-every", kind=Kind.FREE, type=COUNT_OR_ZERO, default=20,
        help="The number of steps between evaluations. A run also evaluates at its start and end. 0 never evaluates.")

    add = parser.group("logging")
    add("--setting", kind=Kind.FREE, metavar="NAME",
        help="The name under which the report and wandb pool this run with its other seeds. If not given, runs are "
             "pooled if their records differ in nothing that decides a result but the seed.")
    add("--wandb-project", kind=Kind.FREE,
        help="Also log to this project of Weights & Biases.")
# fmt: on


def check_run_flags(args: argparse.Namespace) -> None:
    if args.keep_best and not args.eval_every:
        raise UserError("--keep-best goes by the evaluations, and --eval-every 0 turns those off.")


def check_data_flags(args: argparse.Namespace) -> None:
    weights = args.data_weights
    sources = as_list(args.data)
    if weights is not None and len(weights) != len(sources):
        raise UserError(
            f"--data-weights has {len(weights)} numbers, and --data {len(sources)} sources. Give one for each."
        )


def check_rollout_flags(args: argparse.Namespace) -> None:
    check_data_flags(args)
    if args.retokenize and args.single_message:
        raise UserError("--retokenize renders separate messages, and --single-message keeps one. Choose one of them.")
    if args.reward_model_url and not args.reward_model:
        raise UserError("--reward-model-url needs --reward-model too, for its tokenizer and template.")
    if "" in args.stop:
        raise UserError("--stop was given an empty string.")
    if args.eval_tasks == 0:
        raise UserError("--eval-tasks must be at least 1, or -1 for all. To train without evaluating: --eval-every 0.")
    if not (args.env or args.data or args.eval_data or vars(args).get("plan")):
        raise UserError(f"there are no tasks. Pass --env (file.py:Class, or one of {', '.join(BUILT_IN)}) or --data.")


# ---- Other ways to give flags: from a file, and as a wandb sweep writes them. Both become words for argparse ----

Actions = dict[str, argparse.Action]  # By each of their flags.

# Quoted text and an escaped character are kept. A comment starts only where a word could, as in a shell.
_SHELL_PIECE = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|(?P<dropped>\\\n|(?<!\S)#[^\n]*)|\\.""", re.DOTALL)
_TRUTH = {"true": True, "false": False}


def with_files_read(words: list[str], actions: Actions, reading: tuple[Path, ...] = ()) -> list[str]:
    """The words, with each @FILE replaced by those in that file. Raises ValueError if one cannot be read."""
    result: list[str] = []
    for word in words:
        if not word.startswith("@") or _is_value(word, result, actions):
            result.append(word)
            continue
        file = Path(os.path.expanduser(word[1:]))  # A shell leaves a ~ that follows an @ as it is.
        if file.resolve() in reading:
            raise ValueError(f"{word} includes itself")
        result += with_files_read(_words_in(file), actions, (*reading, file.resolve()))
    return result


def _is_value(word: str, earlier: list[str], actions: Actions) -> bool:
    """Whether a word that starts with @ is a flag's value, as a stop string may be, and names no file of flags."""
    last_flag = next((other for other in reversed(earlier) if other.startswith("--")), "")
    action = actions.get(last_flag.replace("_", "-"))
    if action is None or action.nargs == 0:
        return False
    if earlier[-1] == last_flag:
        return True
    return action.dest == "stop" and not os.path.isfile(os.path.expanduser(word[1:]))


def _words_in(file: Path) -> list[str]:
    try:
        text = file.read_text(encoding="utf-8-sig")
        return shlex.split(_SHELL_PIECE.sub(lambda piece: "" if piece["dropped"] else piece[0], text))
    except OSError as error:
        raise ValueError(f"cannot read the flags in {file}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot read the flags in {file}: {error}") from None


def in_usual_spelling(words: list[str], actions: Actions) -> tuple[list[str], dict[str, Any]]:
    """The usual words for what wandb writes, such as --max_turns=3, --retokenize=False and Python's lists.

    No word turns off a switch or clears a flag, so those are returned too, by name. None stands for the default.
    """
    result: list[str] = []
    cleared: dict[str, Any] = {}
    for word in words:
        name, has_value, value = word.partition("=")
        flag = name if name in actions else name.replace("_", "-")
        action = actions.get(flag)
        if action is None:
            result.append(word)
            continue
        cleared.pop(action.dest, None)
        if not has_value:
            result.append(flag)
        elif action.nargs == 0 and value.lower() in _TRUTH:
            if _TRUTH[value.lower()]:
                result.append(flag)
            else:
                cleared[action.dest] = flag.startswith("--no-")
        elif value in ("None", "false", "False"):
            cleared[action.dest] = None
        else:
            result += _with_value(flag, action, value)
    return result, cleared


def _with_value(flag: str, action: argparse.Action, value: str) -> list[str]:
    may_be_list = action.nargs in ("+", 2) and (action.dest != "stop" or trial_id())  # "[1]" is a fine stop string.
    if may_be_list and value.startswith("["):
        with suppress(ValueError, SyntaxError):
            items = ast.literal_eval(value)
            return [flag, *map(str, items)] if items else []
    is_whole = getattr(action.type, "__name__", "") == "int"
    if is_whole and re.fullmatch(r"-?\d+\.0", value):  # A sweep's q_uniform gives floats.
        value = value.removesuffix(".0")
    return [f"{flag}={value}"]


def as_typed(name: str, value: Any) -> str:
    """A flag with this value, as the user would type it."""
    flag = f"--{name.replace('_', '-')}"
    if value is True:
        return flag
    if value is False or value is None or value == []:
        return f"{flag}={'false' if value is False else None}"
    items = value if isinstance(value, list) else [value]
    return shlex.join([flag, *(json.dumps(item) if isinstance(item, dict) else str(item) for item in items)])


def trial_id() -> str | None:
    """The id of the wandb run, if `wandb agent` has started this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def place_trial(args: argparse.Namespace) -> None:
    """Give a sweep's trial a folder of its own inside --out, and make it log to the sweep's project."""
    trial = trial_id()
    if trial and "out" in args and "wandb_project" in args:
        args.out = str(Path(args.out or f"runs/sweep-{os.environ['WANDB_SWEEP_ID']}", trial))
        args.wandb_project = args.wandb_project or os.environ.get("WANDB_PROJECT") or "uncategorized"
