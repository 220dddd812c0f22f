"""The start-up check that a tool call is written, read back and answered as the template means it to be."""

import json
import re
from typing import Any

from envs.base import Message
from episode import Turn
from verbatim.templates.message_forms import as_text_message
from verbatim.templates.probe_messages import CALL, NAME, SEE, TOOLS, USER, VALUE, after, call, caller, tags
from verbatim.templates.renderer import Renderer
from verbatim.templates.reply_parser import Tools, allowed_types, parameters_of
from verbatim.user_error import UserError

# A call in each format that --tool-format can name, for a template that writes none in that format itself.
_NAMED_CALLS = {
    "hermes": '<tool_call>{"name": "NAME", "arguments": {"x": "VALUE"}}</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=NAME>\n<parameter=x>\nVALUE\n</parameter>\n</function>\n</tool_call>",
    "glm": "<tool_call>NAME\n<arg_key>x</arg_key>\n<arg_value>VALUE</arg_value>\n</tool_call>",
    "llama3": '{"name": "NAME", "parameters": {"x": "VALUE"}}',
    "mistral": '[TOOL_CALLS]NAME[ARGS]{"x": "VALUE"}',
}
_SAMPLE_VALUES = {"string": VALUE, "integer": 7, "number": 0.5, "boolean": True, "array": [7], "object": {"x": 7}}


def check_round_trip(template: Any, opening: list[Message], tools: Tools, retokenize: bool) -> None:
    """Play two turns of calls under a `ChatTemplate`, and raise UserError at the first thing that goes wrong."""
    history = [_without_images(message) for message in opening]
    if history[-1]["role"] == "assistant":
        history.pop()  # A prefill only starts the reply that holds the call.
    history = history or [USER]
    opening_length = len(history)
    template.checked_tool_format()
    _check_tools_are_shown(template, history, tools)
    own_call = template.probe.calls.write([CALL])
    if _has_named_format(template) or template.tool_format == "plain":
        own_call = _named_call(template.tool_format, NAME)
    check_instructions(template, own_call, [message for message in history[:1] if message["role"] == "system"])

    for number, tool in enumerate([tools[0], tools[-1]]):
        name = tool.get("function", tool)["name"]
        written, arguments = _sample_reply(template, name, tools)
        (turn,) = template.to_turns([*history, written], tools, last=1)
        reply, message = template.parse(turn, tools, number=number)
        read = [(one.name, one.arguments) for one in reply.tool_calls]
        if json.dumps(read, sort_keys=True) != json.dumps([(name, arguments)], sort_keys=True):
            text = template.codec.decode(turn.sampled_ids)
            raise _refusal(template, f"its call {text[:200]!r} is not read back as {template.tool_format}")
        if "tool_calls" in message:
            message["content"] = ""  # diffusion_gemma puts a header before a later call, which is read as content.

        result = {"role": "tool", "name": name, "tool_call_id": reply.tool_calls[0].id, "content": f"{SEE}{number}"}
        answered = [*history, message, result]
        full = template.codec.decode(template.prompt(answered, tools))
        has_form = template.probe.calls.shows_results if "tool_calls" in message else template.probe.takes_role("tool")
        may_fold = template.tool_format == "plain" or template.asked_tool_format != "auto"
        if name not in full.rpartition(result["content"])[0] or not (has_form or may_fold):
            raise _refusal(template, "it does not show a call's result as a tool's")
        _check_tools_are_shown(template, answered, tools)
        if not retokenize:
            appended = template.appended(turn, history, opening_length, [result], tools, message)
            if not _agrees(template, turn, appended, full, answered):
                problem = "the prompt that is appended to after a call differs from a full render"
                raise _refusal(template, problem, way_out="--retokenize, or ")
        history = answered


def check_instructions(template: Renderer, written: str, system: list[Message], can_be_named: bool = True) -> None:
    """Refuse a prompt whose examples of a call all have another format than `written`, which is the probe's call.

    `can_be_named` is false where calls are written and not read, since --tool-format names only a parser.
    """
    prompt = template.codec.decode(template.codec.encode(template.render([*system, USER], TOOLS)))
    examples = []
    for tag in {"<tool_call>", *tags(written)[:1]}:
        closer = tag.replace("<", "</")
        if closer != tag:
            examples += re.findall(f"{re.escape(tag)}.*?{re.escape(closer)}", prompt, re.DOTALL)
    # Prose may name the two tags, with no call between them.
    examples = [example for example in examples if re.search(r"[{(<=].*\w", _inside(example), re.DOTALL)]
    if not examples or _is_like_one_of(examples, written):
        return
    fitting = [name for name in _NAMED_CALLS if _is_like_one_of(examples, _named_call(name, NAME))]
    way_out = "".join(f"--tool-format {name}, or " for name in fitting if can_be_named)
    raise _refusal(template, f"its prompt asks for calls like {examples[-1][:200]!r}, not {written!r}", way_out)


def _inside(example: str) -> str:
    return example.partition(">")[2].rpartition("<")[0]


def _is_like_one_of(examples: list[str], written: str) -> bool:
    """Whether an example has each word of the format itself, such as "arguments" or "arg_key"."""
    own_words = set(re.findall(r"\b[A-Za-z_]+\b", written)) - {NAME, VALUE, "x", "id", "type", "function"}
    return any(all(word in example for word in own_words) for example in examples)


def _check_tools_are_shown(template: Renderer, messages: list[Message], tools: Tools) -> None:
    """The prompt must show the tools, and "plain" is chosen unasked only for a template that never shows any."""
    if NAME not in template.render(messages, [*tools, *TOOLS]):
        raise _refusal(template, "it leaves the tools out of this env's prompts")
    if template.tool_format == "plain" and template.asked_tool_format == "auto":
        with_system = [{"role": "system", "content": SEE}, USER]
        if any(NAME in template.probe.attempt(sample, TOOLS) for sample in (messages, with_system)):
            raise _refusal(template, "it shows tools only in some conversations, so its own format is not known")


def _has_named_format(template: Renderer) -> bool:
    """Whether only --tool-format says how the model writes a call, since the template has no readable one."""
    shows_format = template.probe.takes_calls and template.own_tool_format is not None
    return template.asked_tool_format in _NAMED_CALLS and not shows_format


def _named_call(tool_format: str, name: str) -> str:
    text = _NAMED_CALLS["hermes" if tool_format == "plain" else tool_format]
    return text.replace("VALUE", VALUE).replace("NAME", name)


def _sample_reply(template: Renderer, name: str, tools: Tools) -> tuple[Message, dict[str, Any]]:
    """A message that calls the tool, and the arguments that it gives."""
    if _has_named_format(template):
        return {"role": "assistant", "content": _named_call(template.asked_tool_format, name)}, {"x": VALUE}
    parameters = parameters_of(tools, name)
    arguments = {}
    for key, schema in (parameters.get("properties") or {}).items():
        types = allowed_types(schema, parameters)
        arguments[key] = next((value for kind, value in _SAMPLE_VALUES.items() if kind in types), VALUE)
    return caller(call(name, arguments)), arguments


def _agrees(template: Renderer, turn: Turn, appended: list[int], full: str, messages: list[Message]) -> bool:
    """Whether the appended prompt is the `full` render of `messages`, but for what docs/templates.md allows."""
    decode = template.codec.decode
    *history, reply, result = messages
    moves_opening = template.probe.moves_opening

    # What stands between the last message and the tool's name may differ, since that is where reasoning goes.
    earlier, found, _ = decode(turn.prompt_ids).rpartition(history[-1]["content"].strip())
    is_first_reply = history[-1]["role"] != "tool"
    if is_first_reply and found and not moves_opening and not full.startswith(earlier + found):
        return False

    added_ids = appended[len(turn.prompt_ids) + len(turn.sampled_ids) :]
    # History may show another end token than the sampled one, or none.
    for sampled_ids in (turn.sampled_ids, turn.sampled_ids[:-1]):
        from_call = decode(sampled_ids + added_ids).partition(result["name"])[2]
        if moves_opening and "tool_calls" not in reply:  # The result is a user's message, and gets the system text.
            ends_alike = after(from_call, result["content"]) == after(full, result["content"])
            if ends_alike and decode(sampled_ids).partition(result["name"])[2] in full:
                return True
        elif result["content"] in from_call and full.endswith(from_call):
            return True
    return False


def _without_images(message: Message) -> Message:
    """The message with only its text. Images do not bear on calls, and would have to be loaded."""
    message = as_text_message(message)
    if isinstance(message["content"], list):
        message["content"] = "".join(part.get("text", "") for part in message["content"])
    return message


def _refusal(template: Renderer, problem: str, way_out: str = "") -> UserError:
    last_resort = "--tool-format plain to describe the tools in text"
    if template.asked_tool_format == "plain":
        last_resort = "another --chat-template, since even --tool-format plain fails"
    return UserError(f"tool calls make no round trip under {template.name}: {problem}. Pass {way_out}{last_resort}.")
