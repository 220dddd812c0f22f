"""An agent's call of the model and its answer, in one form for both of OpenAI's APIs."""

from dataclasses import dataclass, field
from typing import Any

from envs import Message
from envs.messages import image_sources
from verbatim.templates.message_forms import as_text_message, pop_reasoning
from verbatim.user_error import UserError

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
    "chat_template_kwargs": ({},),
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
        message = as_text_message({"content": None, **given})
        if not all(isinstance(source, str) and source.startswith("data:") for source in image_sources([message])):
            raise UserError("an image must be a data URL. No file is read, and no other URL is fetched.")
    except (UserError, TypeError) as error:
        raise Refusal(str(error), param=param) from None
    message.pop("parsed", None)  # The helpers of OpenAI's client add this copy of the content to a reply.
    reasoning = pop_reasoning(message)
    if reasoning:
        message["reasoning_content"] = reasoning
    return {key: value for key, value in message.items() if value or key == "content"}
