"""Conversations with tool calls, for every template."""

from templates_at_hand import encode

from episode import Turn

TYPES = {"city": "string", "zip": "string", "days": "integer", "metric": "boolean", "where": "object"}
PROPERTIES = {key: {"type": kind, "description": key} for key, kind in TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Look it up.", "parameters": PARAMETERS}}
    for name in ("weather", "get_time")
]
ARGUMENTS = {
    "city": "Oslo, {Norway}\n  it's <b>cold</b>",
    "zip": "0150",
    "days": 3,
    "metric": False,
    "where": {"near": [59.9, "fjord", None], "exact": True},
}
OPENING = [{"role": "user", "content": "What is the weather?"}]


def calling(*functions, **fields):
    tool_calls = [
        {"id": f"c0000000{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(functions)
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls, **fields}


def sampled_ids(template, message):
    return template.to_turns([*OPENING, message], TOOLS)[0].sampled_ids


def read(template, text):
    """The reply that a model gives by sampling `text` in its first turn."""
    return template.parse(Turn.of(template.prompt(OPENING, TOOLS), encode(template, text)), TOOLS)[0]
