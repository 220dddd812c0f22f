"""OpenAI's Chat Completions: from a request to a `ModelCall`, and from an `Answer` to the response."""

import json
from collections.abc import Iterator
from typing import Any

from openai.types.chat import ChatCompletion, ChatCompletionChunk

from verbatim.sampling.agents.calls import (
    MODEL_NAME,
    Answer,
    Choice,
    ModelCall,
    Refusal,
    check_tools,
    ignored_settings,
    read_count,
    read_message,
    read_objects,
    read_stop,
)
from verbatim.templates.text_codec import encodable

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
    )


def response(answer: Answer, body: dict[str, Any]) -> dict[str, Any]:
    choices = []
    for index, choice in enumerate(answer.choices):
        choices.append({"index": index, "message": _message(choice), "finish_reason": _finish_reason(choice)})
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
