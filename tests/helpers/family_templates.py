"""Small templates written here, each with the habits of a public family that trl does not ship."""

LOOP = """{%- if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}
{%- if m.role == "assistant" %}<|assistant|>REPLY<|end|>
{%- elif m.role == "tool" %}<|tool|>RESULT<|end|>
{%- else %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}{% if add_generation_prompt %}<|assistant|>PROMPT{% endif %}"""
NAME = "{{ c.function.name }}"
JSON = "{{ c.function.arguments | tojson }}"
JSON_OF_VALUE = "{{ v if v is string else v | tojson }}"


def family(reply, result="{{ m.content }}", prompt="", checks=""):
    return checks + LOOP.replace("REPLY", reply).replace("RESULT", result).replace("PROMPT", prompt)


def calls(opening, call, separator, closing):
    each = "{% for c in m.tool_calls %}" + call + "{% if not loop.last %}" + separator + "{% endif %}{% endfor %}"
    return "{{ m.content }}{% if m.tool_calls %}" + opening + each + closing + "{% endif %}"


def arguments(argument):
    return "{% for k, v in c.function.arguments | items %}" + argument + "{% endfor %}"


MUST_ALTERNATE = """{%- for m in messages if m.role in ("user", "assistant") and not m.tool_calls %}
{%- if (m.role == "user") != (loop.index0 is even) %}{{ raise_exception("take turns") }}{% endif %}{% endfor %}"""
MUST_SAY_SOMETHING = """{%- for m in messages if m.role == "assistant" and not m.content and not m.tool_calls %}
{{- raise_exception("empty reply") }}{% endfor %}"""
MUST_FOLLOW_A_CALL = """{%- for m in messages %}
{%- if m.role == "tool" and loop.previtem.role != "tool" and not loop.previtem.tool_calls %}
{{- raise_exception("no call") }}{% endif %}{% endfor %}"""
MUST_HAVE_SHORT_IDS = """{%- for m in messages %}{% for c in m.tool_calls or [] if c.id | length != 9 %}
{{- raise_exception("bad id") }}{% endfor %}{% endfor %}"""

THINKING_PARTS = """{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}
{{- "[PONDER]" ~ p.thinking ~ "[/PONDER]" if p.type == "thinking" else p.text }}{% endfor %}{% endif %}"""
THOUGHT_BLOCKS = """{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content.blocks %}
{{- "<|inner|>" if b.type == "thoughts" else "<|outer|>" }}{{ b.text }}{% endfor %}{% endif %}"""

# As in Nemotron Nano, a last reply goes on from the generation prompt, and its calls get a turn of their own.
LAST_REPLY_APART = (
    "{% if loop.last and m.content %}<think>{{ m.content }}{{ '<|end|><|assistant|>' if m.tool_calls }}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}"
)

FAMILIES = {
    "kimi": family(
        calls("<|section|>", "<|call|>{{ c.id }}<|arguments|>" + JSON + "<|call_end|>", "", "<|section_end|>"),
        result="## Return of {{ m.tool_call_id }}\n{{ m.content }}",
    ),
    "minimax": family(
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        + calls(
            "<mini:tool_call>\n",
            f'<invoke name="{NAME}">\n'
            + arguments('<parameter name="{{ k }}">' + JSON_OF_VALUE + "</parameter>\n")
            + "</invoke>\n",
            "",
            "</mini:tool_call>",
        ),
        prompt="<think>",
        checks=MUST_FOLLOW_A_CALL,
    ),
    "seed": family(
        "{% if m.reasoning_content %}<seed:think>{{ m.reasoning_content }}</seed:think>{% endif %}"
        + calls(
            "",
            f"<seed:tool_call>\n<function={NAME}>\n"
            + arguments("<parameter={{ k }}>{{ v }}</parameter>\n")
            + "</function>\n</seed:tool_call>",
            "{{ '\\n' }}",
            "",
        )
    ),
    "deepseek_v3_1": family(
        calls(
            "<｜calls｜>",
            "<｜call｜>{{ c.function.name + '<｜sep｜>' + c.function.arguments }}<｜stop｜>",
            "",
            "<｜over｜>",
        )
    ),
    "command_r": family(
        calls(
            "Action:\n```json\n[\n",
            f'{{ "tool_name": "{NAME}",\n  "parameters": {{{{ c.function.arguments | tojson(indent=4) }}}}\n}}',
            ",\n",
            "]```",
        )
    ),
    "command_r7b": """{%- set count = namespace(calls=0, results=0) %}{{ tools | tojson if tools }}
{%- for m in messages %}<|TURN|>
{%- if m.tool_calls %}<|BOT|><|PLAN|>{{ m.tool_plan }}<|END_PLAN|><|ACTION|>[
{%- for c in m.tool_calls %}{"id": "{{ count.calls }}", "tool_name": "{{ c.function.name }}", "parameters": {{
c.function.arguments | tojson }}}{{ "" if loop.last else ", " }}{% set count.calls = count.calls + 1 %}{% endfor -%}
]<|END_ACTION|>
{%- elif m.role == "assistant" %}<|BOT|><|SAY|>{{ m.content }}<|END_SAY|>
{%- elif m.role == "tool" %}<|SYSTEM|>{{ count.results }}: {{ m.content }}{% set count.results = count.results + 1 %}
{%- else %}<|USER|>{{ m.content }}{% endif %}<|END_TURN|>
{%- endfor %}{{ "<|TURN|><|BOT|>" if add_generation_prompt }}""",
    "apertus": """{% for t in tools or [] %}{{ "// " + t.description + " type " + t.name }}{% endfor %}
{%- for m in messages %}
{%- if m.role == "assistant" %}{{ "<|assistant|>" if loop.previtem.role != "tool" }}"""
    + calls(
        "<|tools|>[", """{{ '{"' + c.function.name + '": ' + c.function.arguments + '}' }}""", ", ", "]<|run|>"
    ).replace("{{ m.content }}", THOUGHT_BLOCKS)
    + """{%- elif m.role == "tool" %}[{{ m.content }}]
{%- else %}{{ "<|assistant_end|>" if not loop.first }}<|user|>{{ m.content }}<|user_end|>{% endif %}
{%- endfor %}{{ "<|assistant|>" if add_generation_prompt }}""",
    "nemotron_nano": family(
        calls("<TOOLCALL>[", f'{{"name": "{NAME}", "arguments": {JSON}}}', ", ", "]</TOOLCALL>").replace(
            "{{ m.content }}", LAST_REPLY_APART
        ),
        prompt="<think>",
    ),
    "ministral": family(
        calls("", f"[TOOL_CALLS]{NAME}[ARGS]{JSON}", "", "").replace("{{ m.content }}", THINKING_PARTS),
        checks=MUST_ALTERNATE + MUST_SAY_SOMETHING + MUST_HAVE_SHORT_IDS,
    ),
    "functionary": family(calls("", f"<function={NAME}>{JSON}</function>", "", "")),
    "name_last": family(calls("", "<act>{{ c.function | tojson(sort_keys=true) }}</act>", "", "")),
    "words": family(calls("", f"CALL {NAME} WITH {JSON}", " ", "")),
    "granite_3_3": family("{{ m.content }}").replace("<|system|>", "<|start_of_role|>available_tools", 1),
}
