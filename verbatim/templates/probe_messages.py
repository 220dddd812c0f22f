"""The small conversations that a template is probed with."""

from typing import Any

from envs import Message

# Words that no template writes itself, so finding one in a render shows where that part of a message went.
ASK = "verbatimask"  # what the user says first
SAY = "verbatimsay"  # the assistant's reply
SEE = "verbatimsee"  # an observation
THINK = "verbatimthink"  # reasoning
VALUE = "verbatimvalue"  # an argument of a tool call
NAME = "verbatimname"  # the name of a tool
CALL_ID = "c00000000"

# qwen3 reads the first, gptoss the third, and Command R7B the last.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan")


def tool(name: str, types: dict[str, str]) -> dict[str, Any]:
    """A schema, from the type of each argument."""
    properties = {key: {"type": kind, "description": key} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)[:1]}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def call(name: str, arguments: Any, id: str = CALL_ID) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def caller(*calls: dict[str, Any]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


def observation(role: str, content: str = SEE) -> Message:
    message = {"role": role, "content": content}
    if role == "tool":
        return {**message, "name": NAME, "tool_call_id": CALL_ID}
    return message


USER = {"role": "user", "content": ASK}
ASSISTANT = {"role": "assistant", "content": SAY}
TOOLS = [tool(NAME, {"x": "string"})]
ARGUMENTS = TOOLS[0]["function"]["parameters"]
CALL = call(NAME, {"x": VALUE})
CALLER = caller(CALL)
