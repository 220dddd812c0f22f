"""OpenAI's Responses: from a request to a `ModelCall`, and from an `Answer` to the response."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from openai.types.responses import Response

from envs.base import Message
from verbatim.agents.chat_api import (
    MODEL_NAME,
    Answer,
    ModelCall,
    Refusal,
    check_tools,
    ignored_settings,
    read_count,
    read_message,
    read_objects,
    read_stop,
    read_template_kwargs,
    written_arguments,
)
from verbatim.templates.text_codec import encodable

Item = dict[str, Any]

_ID_PREFIX = "resp_"

# A response repeats these from its request. Temperature and top-p are left out, since the run's own are used.
_ECHOED = (
    *("instructions", "tools", "tool_choice", "parallel_tool_calls", "previous_response_id", "max_output_tokens"),
    *("metadata", "reasoning", "text", "truncation", "user", "safety_identifier", "prompt_cache_key"),
)


def read_call(body: dict[str, Any]) -> ModelCall:
    for name in ("conversation", "prompt", "background"):
        if body.get(name):
            raise Refusal(f"{name} is not supported. Send the whole input, or previous_response_id.", param=name)
    items = [{"role": "user", "content": body["input"]}] if isinstance(body.get("input"), str) else None
    messages = _as_messages(items or read_objects(body, "input"))
    if not messages and not body.get("previous_response_id"):
        raise Refusal("input must not be empty.", param="input")

    ignored = ignored_settings(body)
    text_options = body.get("text")
    if isinstance(text_options, dict) and text_options.get("format") not in (None, {"type": "text"}):
        ignored.append("text.format")
    call = ModelCall(
        messages=[read_message(message, "input") for message in messages],
        tools=check_tools([_as_chat_tool(tool) for tool in read_objects(body, "tools")]),
        reads_calls=body.get("tool_choice") != "none",
        ignored=ignored,
        max_tokens=read_count(body, "max_output_tokens"),
        stop=read_stop(body),
        template_kwargs=read_template_kwargs(body),
    )
    if body.get("instructions"):
        call.instructions = [read_message({"role": "system", "content": body["instructions"]}, "instructions")]
    if body.get("previous_response_id"):
        call.previous_answer = str(body["previous_response_id"]).removeprefix(_ID_PREFIX)
    return call


def with_items_filled_in(body: dict[str, Any], answers: Callable[[], list[Answer]]) -> dict[str, Any]:
    """The request with each reference replaced by its item. Vercel's AI SDK, for one, sends only an item's id."""
    items = body.get("input")
    if not isinstance(items, list) or not any(map(_is_reference, items)):
        return body
    given = {item["id"]: item for answer in answers() for item in _output(answer)}
    filled = []
    for item in items:
        if not _is_reference(item):
            filled.append(item)
        elif str(item.get("id")) in given:
            filled.append(given[item["id"]])
        else:
            raise Refusal(f"this episode has no item with the id {item.get('id')!r:.80}.", param="input", status=404)
    return {**body, "input": filled}


def _is_reference(item: Any) -> bool:
    """Whether an item only names an earlier one. The API lets such a reference leave out its type."""
    return isinstance(item, dict) and (item.get("type") == "item_reference" or set(item) - {"type"} == {"id"})


def _as_chat_tool(tool: Item) -> Item:
    function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
    return {"type": tool.get("type"), "function": function}


def _as_messages(items: list[Item]) -> list[Message]:
    """The items as chat messages. One reply is several items: its reasoning, its text, and then its calls."""
    messages: list[Message] = []
    for item in items:
        kind = item.get("type") or "message"
        if kind == "reasoning":
            parts = read_objects(item, "content") or read_objects(item, "summary")
            reasoning = "".join(str(part.get("text", "")) for part in parts)
            messages.append({"role": "assistant", "content": "", "reasoning_content": reasoning})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            messages[-1].setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
        elif kind == "function_call_output":
            content = _as_chat_content(item.get("output"))
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
        elif kind == "message":
            message = {"role": item.get("role"), "content": _as_chat_content(item.get("content"))}
            follows_own_part = messages and messages[-1]["role"] == "assistant" and not messages[-1]["content"]
            if follows_own_part and message["role"] == "assistant":
                messages[-1]["content"] = message["content"]
            else:
                messages.append(message)
        else:
            raise Refusal(f"input items of type {kind!r:.40} are not supported.", param="input")
    return messages


def _as_chat_content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        is_text = isinstance(part, dict) and part.get("type") in ("input_text", "output_text")
        parts.append({"type": "text", "text": part.get("text")} if is_text else part)
    return parts


def response(answer: Answer, body: dict[str, Any]) -> dict[str, Any]:
    is_cut = _is_cut(answer)
    whole = {
        "id": _ID_PREFIX + answer.id,
        "object": "response",
        "created_at": answer.created,
        "completed_at": None if is_cut else answer.created,
        "model": MODEL_NAME,
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "error": None,
        "output": _output(answer),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.sampled_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + answer.sampled_tokens,
        },
    }
    echoed = {name: body[name] for name in _ECHOED if body.get(name) is not None}
    return Response.model_validate(whole).to_dict() | echoed


def _is_cut(answer: Answer) -> bool:
    (choice,) = answer.choices
    return choice.was_cut and "tool_calls" not in choice.message


def _output(answer: Answer) -> list[Item]:
    message = answer.choices[0].message
    items: list[Item] = []
    if "reasoning_content" in message:
        part = {"type": "reasoning_text", "text": message["reasoning_content"]}
        items.append({"type": "reasoning", "id": f"rs_{answer.id}", "summary": [], "content": [part]})
    is_cut_in_reasoning = _is_cut(answer) and "reasoning_content" in message
    if message["content"] or not ("tool_calls" in message or is_cut_in_reasoning):
        part = {"type": "output_text", "text": message["content"], "annotations": []}
        items.append({"type": "message", "id": f"msg_{answer.id}", "role": "assistant", "content": [part]})
    for call in message.get("tool_calls", []):
        function = {"name": encodable(call["function"]["name"]), "arguments": written_arguments(call)}
        items.append({"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], **function})
    items = [{**item, "status": "completed"} for item in items]
    if _is_cut(answer):
        items[-1]["status"] = "incomplete"
    return items


def events(answer: Answer, body: dict[str, Any]) -> Iterator[str]:
    """The finished reply as server-sent events."""
    whole = response(answer, body)
    started: dict[str, Any] = {
        **whole,
        "status": "in_progress",
        "completed_at": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
    }
    listed: list[tuple[str, Item]] = [("created", {"response": started}), ("in_progress", {"response": started})]
    for index, item in enumerate(whole["output"]):
        for kind, fields in _item_events(item):
            listed.append((kind, {"output_index": index, **fields}))
    listed.append((whole["status"], {"response": whole}))
    for number, (kind, fields) in enumerate(listed):
        event = {"type": f"response.{kind}", "sequence_number": number, **fields}
        yield f"event: response.{kind}\ndata: {json.dumps(event)}\n\n"


def _item_events(item: Item) -> Iterator[tuple[str, dict[str, Any]]]:
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": {**item, "status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", {**place, "delta": item["arguments"]}
        yield "function_call_arguments.done", {**place, "name": item["name"], "arguments": item["arguments"]}
    else:
        (part,) = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": {**item, "status": "in_progress", "content": []}}
        yield "content_part.added", {**place, "part": {**part, "text": ""}}
        yield f"{part['type']}.delta", {**place, "delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", {**place, "text": part["text"], "logprobs": []}
        yield "content_part.done", {**place, "part": part}
    yield "output_item.done", {"item": item}
