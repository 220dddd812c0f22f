"""An agent's call of the model and its answer, and how OpenAI's Chat Completions API writes them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from openai.types.chat import ChatCompletion, ChatCompletionChunk

from envs.base import Message, image_sources
from verbatim.templates.message_forms import as_text_message, pop_reasoning
from verbatim.templates.text_codec import encodable
from verbatim.user_error import UserError

# ---- The form that both of OpenAI's APIs are read into ----

MODEL_NAME = "policy"  # Libraries guess from a name, and would take the start of "Qwen/..." for a provider.
_MAX_STOP_STRINGS = 64

# The run decides how to sample, and never constrains it: either would part the sampler from the trainer.
# Each setting is listed with the values that ask for nothing.
_IGNORED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "temperature": (),
    "top_p": (),
    "top_k": (),
    "min_p": (),
    "seed": (),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "parallel_tool_calls": (True,),
    "reasoning_effort": (),
    "reasoning": ({},),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
    "continue_final_message": (False,),
}


class Refusal(Exception):
    """An error for the client, in OpenAI's shape."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.param = param
        self.status = status

    def as_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


@dataclass
class ModelCall:
    messages: list[Message]
    tools: list[dict[str, Any]]
    reads_calls: bool  # It is false under tool_choice "none".
    ignored: list[str]  # The settings that were sent and have no effect.
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    samples: int = 1
    # These two come before `messages`. Only the Responses API has them.
    instructions: list[Message] = field(default_factory=list)
    previous_answer: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    role: str = ""  # These two come from the `model` that was asked for.
    trained: bool = True

    def take_role_from(self, model: Any) -> None:
        """Read what `Endpoint.model_for` has written. A library may have put its provider's name before that."""
        named = re.fullmatch(rf"(?:.*/)?{MODEL_NAME}@([^@]*)(@untrained)?", str(model))
        if named:
            self.role = unquote(named[1])
            self.trained = not named[2]


@dataclass
class Choice:
    message: Message  # It has content, and may have reasoning_content and tool_calls.
    was_cut: bool
    sampled_tokens: int
    reasoning_tokens: int


@dataclass
class Answer:
    id: str
    created: int
    prompt_tokens: int
    choices: list[Choice]

    @property
    def sampled_tokens(self) -> int:
        return sum(choice.sampled_tokens for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)


def ignored_settings(body: dict[str, Any]) -> list[str]:
    return [name for name, idle in _IGNORED_SETTINGS.items() if body.get(name) not in (None, *idle)]


def read_count(body: dict[str, Any], name: str, highest: int | None = None) -> int | None:
    value = body.get(name)
    if value is None:
        return None
    if type(value) is not int or value < 1:
        raise Refusal(f"{name} must be a whole number above 0.", param=name)
    if highest and value > highest:
        raise Refusal(f"{name} must be at most {highest}.", param=name)
    return value


def read_stop(body: dict[str, Any]) -> list[str]:
    stop = body.get("stop") or []
    if isinstance(stop, str):
        stop = [stop]
    if not isinstance(stop, list) or len(stop) > _MAX_STOP_STRINGS or not all(isinstance(one, str) for one in stop):
        raise Refusal(f"stop must be a string, or a list of at most {_MAX_STOP_STRINGS} strings.", param="stop")
    return [one for one in stop if one]


def read_template_kwargs(body: dict[str, Any]) -> dict[str, Any]:
    """The call's variables for the chat template. As on a vLLM server, one that is null or "auto" is not given."""
    variables = body.get("chat_template_kwargs")
    if not isinstance(variables, dict | None):
        raise Refusal("chat_template_kwargs must be an object.", param="chat_template_kwargs")
    return {name: value for name, value in (variables or {}).items() if value not in (None, "auto")}


def read_objects(body: dict[str, Any], name: str) -> list[dict[str, Any]]:
    items = body.get(name) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise Refusal(f"{name} must be a list of objects.", param=name)
    return items


def check_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for tool in tools:
        function = tool.get("function")
        has_name = isinstance(function, dict) and isinstance(function.get("name"), str)
        if tool.get("type") != "function" or not has_name:
            raise Refusal('each tool must be of type "function", and have a name.', param="tools")
        # Some formats read a reply's arguments by this schema. By then it is too late to refuse the call.
        schema = tool["function"].get("parameters") or {}
        if not isinstance(schema, dict) or not isinstance(schema.get("properties") or {}, dict):
            raise Refusal("a tool's parameters, and their properties, must be JSON objects.", param="tools")
    return tools


def read_message(given: Message, param: str) -> Message:
    """A message in the form in which replies are recorded, so that one which comes back unchanged is equal."""
    try:
        message = as_text_message(_with_refusal_as_text(given))
        if not all(isinstance(source, str) and source.startswith("data:") for source in image_sources([message])):
            raise UserError("an image must be a data URL. No file is read, and no other URL is fetched.")
    except (UserError, TypeError) as error:
        raise Refusal(str(error), param=param) from None
    message.pop("parsed", None)  # The helpers of OpenAI's client add this copy of the content to a reply.
    reasoning = pop_reasoning(message)
    if reasoning:
        message["reasoning_content"] = reasoning
    return {key: value for key, value in message.items() if value or key == "content"}


def _with_refusal_as_text(given: Message) -> Message:
    """A refusal is something that the assistant has said. It comes as a part of the content, or in its place."""
    message = dict(given)
    refusal = message.pop("refusal", None)
    content = message.get("content")
    if refusal and not content:
        content = refusal
    if isinstance(content, list):
        content = [_refusal_as_text(part) for part in content]
    return {**message, "content": content}


def _refusal_as_text(part: Any) -> Any:
    is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
    return {"type": "text", "text": part.get("refusal")} if is_refusal else part


# ---- Chat Completions: from a request to a `ModelCall`, and from an `Answer` to the response ----

_MAX_SAMPLES = 128  # It is OpenAI's own limit on n.


def read_call(body: dict[str, Any]) -> ModelCall:
    messages = [read_message(message, "messages") for message in read_objects(body, "messages")]
    if not messages:
        raise Refusal("messages must not be empty.", param="messages")
    if body.get("functions"):
        raise Refusal("functions is not supported. Send them as tools.", param="functions")
    return ModelCall(
        messages=messages,
        tools=check_tools(read_objects(body, "tools")),
        reads_calls=body.get("tool_choice") != "none",
        ignored=ignored_settings(body),
        max_tokens=read_count(body, "max_completion_tokens") or read_count(body, "max_tokens"),
        stop=read_stop(body),
        samples=read_count(body, "n", _MAX_SAMPLES) or 1,
        template_kwargs=read_template_kwargs(body),
    )


def response(answer: Answer, body: dict[str, Any]) -> dict[str, Any]:
    choices = []
    for index, choice in enumerate(answer.choices):
        message = {**_message(choice), "refusal": None}
        choices.append({"index": index, "message": message, "logprobs": None, "finish_reason": _finish_reason(choice)})
    whole = {**_heading(answer, "chat.completion"), "choices": choices, "usage": _usage(answer)}
    return ChatCompletion.model_validate(whole).to_dict()


def events(answer: Answer, body: dict[str, Any]) -> Iterator[str]:
    """The finished replies as server-sent events."""
    heading = _heading(answer, "chat.completion.chunk")
    chunks = []
    for index, choice in enumerate(answer.choices):
        delta = _message(choice)
        for place, call in enumerate(delta.get("tool_calls", [])):
            call["index"] = place
        chunks.append({**heading, "choices": [{"index": index, "delta": delta, "finish_reason": None}]})
        chunks.append({**heading, "choices": [{"index": index, "delta": {}, "finish_reason": _finish_reason(choice)}]})
    options = body.get("stream_options")
    if isinstance(options, dict) and options.get("include_usage"):
        chunks.append({**heading, "choices": [], "usage": _usage(answer)})
    for chunk in chunks:
        yield f"data: {json.dumps(ChatCompletionChunk.model_validate(chunk).to_dict())}\n\n"
    yield "data: [DONE]\n\n"


def written_arguments(call: dict[str, Any]) -> str:
    return encodable(json.dumps(call["function"]["arguments"], ensure_ascii=False))


def _heading(answer: Answer, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{answer.id}", "object": kind, "created": answer.created, "model": MODEL_NAME}


def _message(choice: Choice) -> dict[str, Any]:
    message = dict(choice.message)
    if "reasoning_content" in message:
        message["reasoning"] = message["reasoning_content"]  # Clients read one name or the other.
    if "tool_calls" in message:
        message["content"] = message["content"] or None
        message["tool_calls"] = []
        for call in choice.message["tool_calls"]:
            function = {"name": encodable(call["function"]["name"]), "arguments": written_arguments(call)}
            message["tool_calls"].append({**call, "function": function})
    return message


def _finish_reason(choice: Choice) -> str:
    if "tool_calls" in choice.message:
        return "tool_calls"
    return "length" if choice.was_cut else "stop"


def _usage(answer: Answer) -> dict[str, Any]:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.sampled_tokens,
        "total_tokens": answer.prompt_tokens + answer.sampled_tokens,
        "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
    }
