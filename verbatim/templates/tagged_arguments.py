"""Arguments that stand bare between tags, so that only the schema tells the string "7" from the number."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from verbatim.templates.literals import Literals, skip_space, unique_keys
from verbatim.templates.markup import SPACE, loose_pattern

Tools = list[dict[str, Any]]

_STRING_TYPES = {"string", "str", "text"}
_NULL_TYPES = {"null", "none", "nonetype"}
_MAX_SCHEMA_DEPTH = 16  # A schema may refer to itself.


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument is `before_key`, its key, `after_key`, its value and `after_value`."""

    before_key: str
    after_key: str
    after_value: str
    # What takes the place of `after_key` before other values than strings. DeepSeek writes string="false" there.
    after_other_keys: tuple[str, ...] = ()

    def read(self, text: str, place: int, parameters: dict[str, Any]) -> tuple[dict[str, Any], int]:
        """The arguments from `place` on, and the place after them. `parameters` is the tool's schema."""
        after_key = "|".join(loose_pattern(ending) for ending in (self.after_key, *self.after_other_keys))
        start = re.compile(rf"{loose_pattern(self.before_key)}{SPACE}([^<>\n\"]{{1,128}}?){SPACE}({after_key})")
        closer = self.after_value.strip()
        space_before = self.after_key.removeprefix(self.after_key.rstrip())
        space_after = self.after_value.removesuffix(self.after_value.lstrip())

        pairs = []
        while match := start.match(text, skip_space(text, place)):
            key = match[1]
            end = text.find(closer, match.end())
            if end < 0:
                raise ValueError(f'the value of "{key}" was cut short')
            value = text[match.end() : end]
            if start.search(value):
                raise ValueError(f'the value of "{key}" lacks its {closer}')
            value = value.removeprefix(space_before).removesuffix(space_after)
            types = allowed_types(_schema_of(key, parameters), parameters)
            if self.after_other_keys and (not types or types & _STRING_TYPES):
                is_marked_string = re.fullmatch(loose_pattern(self.after_key), match[2])
                if is_marked_string:
                    types = {"string"}
                elif types != {"string"}:
                    types = set()
            pairs.append((key, _typed(value, types)))
            place = end + len(closer)
        return unique_keys(pairs), place


def parameters_of(tools: Tools, name: str) -> dict[str, Any]:
    for tool in tools:
        function = tool.get("function", tool)
        if function.get("name") == name:
            return function.get("parameters") or function.get("input_schema") or function.get("inputSchema") or {}
    return {}


def _schema_of(key: str, parameters: dict[str, Any]) -> Any:
    properties = parameters.get("properties", parameters)  # Some data sets list the arguments directly.
    return (properties or {}).get(key, parameters.get("additionalProperties"))


def allowed_types(schema: Any, root: dict[str, Any], depth: int = 0) -> set[str]:
    """The names of the types that a schema allows, in lower case. It is empty if the schema does not say."""
    if isinstance(schema, str):
        schema = {"type": schema}
    if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
        return set()
    types = _named_types(schema.get("type") or [])
    values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
    types |= {type(value).__name__.lower() for value in values}
    if schema.get("nullable") and types:
        types.add("null")

    options = [option for key in ("anyOf", "oneOf", "allOf") for option in _listed(schema, key)]
    if "$ref" in schema:
        options.append(_referred(schema["$ref"], root))
    for option in options:
        types |= allowed_types(option, root, depth + 1)
    return types


def _listed(schema: dict[str, Any], key: str) -> Sequence[Any]:
    """A malformed schema says nothing about the type. It may be an agent's, and must not end the run."""
    value = schema.get(key)
    return value if isinstance(value, list | tuple) else ()


def _named_types(written: str | list[Any]) -> set[str]:
    """From "string", ["string", "null"], "STRING", "str, optional" or "Optional[str]"."""
    text = " ".join(map(str, written)) if isinstance(written, list) else str(written)
    text = re.sub(r"(optional|union)\[", r"\1 ", text.lower())
    text = re.sub(r"\[.*?\]", "", text)  # The str of list[str] is not the argument's type.
    names = {"null" if word == "optional" else word for word in re.findall(r"\w+", text)}
    return {"string" if name in _STRING_TYPES else name for name in names}


def _referred(reference: Any, root: Any) -> Any:
    for key in str(reference).split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _typed(text: str, types: set[str]) -> Any:
    """The text itself if a string is allowed or the text is no literal, and otherwise its value."""
    if types & _STRING_TYPES:
        is_null = types & _NULL_TYPES and text in ("null", "None")
        return None if is_null else text
    try:
        value, end = Literals().read(text, 0)
    except (ValueError, RecursionError):
        return text
    return text if text[end:].strip() else value
