"""The templates that are meant for tools."""

from tiny import CHATML

FOR_TOOLS = "{% for tool in tools %}{{ tool.function | tojson }}{% endfor %}" + CHATML.replace(
    "message.content",
    "message.content ~ ('<tool_call>%s</tool_call>' % message.tool_calls[0].function | tojson"
    " if message.tool_calls else '')",
)
