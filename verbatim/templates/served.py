"""The template that is saved with a model, so that a stock server gives it the prompts that training gave."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from verbatim.templates.message_forms import PART_TYPES, PLAIN_TOOLS, call_spelling
from verbatim.templates.probe_messages import CALL, REASONING_FIELDS
from verbatim.templates.renderer import Renderer, read_template

_FOLDS = Path(__file__).with_name("served.jinja")

# The names of vLLM 0.32's parsers: for our named formats, and else by a sign in a call or in the reasoning's opener.
_CALL_PARSERS = {
    "plain": "hermes",
    "hermes": "hermes",
    "qwen3_coder": "qwen3_coder",
    "glm": "glm47",
    "llama3": "llama3_json",
    "mistral": "mistral",
}
_CALL_PARSERS_BY_SIGN = {
    "to=functions.": "openai",
    "<|tool_call>": "gemma4",
    "<start_function_call>": "functiongemma",
    "<|tool_call_start|>": "lfm2",
    "<atem:function_calls>": "muse_glimmer",
    "<function_calls>": "olmo3",
    "<|content_invoke_tool_json|>": "inkling",
    "<｜DSML｜ calls>": "deepseek_v41",
    "<｜DSML｜tool_calls>": "deepseek_v4",
    "<｜DSML｜function_calls>": "deepseek_v32",
    "function<｜tool▁sep｜>": "deepseek_v3",
    "<｜tool▁sep｜>": "deepseek_v31",
    "<|tool_calls_section_begin|>": "kimi_k2",
    "<minimax:tool_call>": "minimax_m2",
    "<seed:tool_call>": "seed_oss",
    "<|tools_prefix|>": "apertus",
    "<|START_ACTION|>": "cohere_command3",
    "<|tool_call|>": "granite",
}
_REASONING_PARSERS_BY_SIGN = {
    "<think>": "deepseek_r1",
    "<|channel|>analysis": "openai_gptoss",
    "<|channel>thought": "gemma4",
    "to=self": "muse_glimmer",
    "<|content_thinking|>": "inkling",
    "<seed:think>": "seed_oss",
    "[THINK]": "mistral",
    "<|START_THINKING|>": "cohere_command3",
}


def served_template(template: Renderer) -> str | dict[str, str]:
    """The Jinja to save: the template itself, after its variables' defaults and our folds."""
    if not template.source:
        return ""
    prelude = "".join(_default(name, value) for name, value in template.kwargs.items() if name.isidentifier())
    is_plain = template.tool_format == "plain"  # The tools then never reach the template that is meant for them.
    shows_everything = [read_template(name, None) for name in ("qwen3_with_thinking", "qwen3_without_thinking")]
    if is_plain or template.source not in shows_everything:
        prelude += f"{{%- set training = {_fold_settings(template)!r} %}}\n{_FOLDS.read_text()}"
    if template.tool_source == template.source or is_plain:
        return prelude + template.source
    return {"default": prelude + template.source, "tool_use": prelude + template.tool_source}


def serve_command(template: Renderer, folder: Path) -> str:
    """How to serve the model so that its calls and its reasoning are read."""
    command = f"vllm serve {shlex.quote(str(folder))}"
    if not template.source:
        return command
    opener, closer = template.probe.reasoning_markers
    reasoning_parser = _by_sign(_REASONING_PARSERS_BY_SIGN, opener)
    if opener == "<think>":
        is_used = closer in template.source and closer in template.tokenizer.get_added_vocab()
        if not is_used:
            reasoning_parser = None
        elif not template.probe.first.rstrip().endswith(opener):
            reasoning_parser = "qwen3"
    if reasoning_parser:
        command += f" --reasoning-parser {reasoning_parser}"

    call_parser = _CALL_PARSERS.get(template.tool_format or "")
    call_parser = call_parser or _by_sign(_CALL_PARSERS_BY_SIGN, template.probe.calls.write([CALL]))
    if call_parser is None:
        return f"{command}  # No --tool-call-parser is known for this model's calls."
    return f"{command} --enable-auto-tool-choice --tool-call-parser {call_parser}"


def _by_sign(parsers: dict[str, str], text: str) -> str | None:
    return next((parser for sign, parser in parsers.items() if sign in text), None)


def _default(name: str, value: Any) -> str:
    """A line of Jinja that gives a variable its default.

    Python's repr of a JSON value is also a literal of Jinja's. transformers passes None for missing documents.
    """
    is_missing = f"{name} is not defined" + (" or documents is none" if name == "documents" else "")
    return f"{{%- set {name} = {value!r} if {is_missing} else {name} %}}\n"


def _fold_settings(template: Renderer) -> dict[str, Any]:
    """What served.jinja needs to know of the template, to fold as `message_forms.fold` does."""
    probe = template.probe
    plain_tools = template.tool_format == "plain"
    spelling = call_spelling(probe, plain_tools)
    before_schemas, after_schemas = PLAIN_TOOLS.format(schemas="\0").split("\0")
    return {
        "plain_tools": plain_tools,
        "before_schemas": before_schemas,
        "after_schemas": after_schemas,
        "no_tools": [] if probe.fewest_tools == [] else None,
        "bare_tools": probe.needs_bare_tools,
        "spelling": asdict(spelling) if spelling else None,
        "arguments_as_text": probe.call_form.arguments_as_text,
        "result_after_call": probe.calls.shows_results,
        "result_after_text": probe.takes_role("tool"),
        "first_system": probe.takes_system,
        "later_system": probe.takes_role("system"),
        "first_developer": probe.takes_developer,
        "later_developer": probe.takes_role("developer"),
        "repeated_user": probe.takes_repeats,
        "reasoning_field": probe.reasoning_field,
        "reasoning_fields": list(REASONING_FIELDS),
        "reasoning_frame": list(probe.reasoning_frame),
        "wants_parts": template.wants_parts,
        "result_images": probe.shows_images("tool"),
        "part_types": list(PART_TYPES),
    }
