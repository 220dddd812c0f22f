"""An env made of typed Python functions."""

import asyncio
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from envs.base import Env, Message, Reply, Step, ToolCall, image_part, is_image_part
from verbatim.redaction import without_secrets
from verbatim.user_error import UserError

CACHED_TOOLS = 256  # bounded, since a tool that is a closure keeps its episode's env alive

in_worker = False  # Whether this is a worker process.


class Unavailable(Exception):
    """A tool raises this for what is not the model's fault, such as a server that is down. It fails the episode."""


def tool_schema(tool: Callable[..., Any] | dict[str, Any]) -> dict[str, Any]:
    """The JSON schema that chat templates expect, from a signature and a docstring."""
    if not isinstance(tool, dict):
        if not hasattr(tool, "__name__"):
            raise UserError(f"a tool must be a named function, a method or a schema, not {tool!r:.80}.")
        return _function_schema(_unbound(tool), inspect.ismethod(tool))
    schema: dict[str, Any] = tool if "function" in tool else {"type": "function", "function": tool}
    match schema:
        case {"function": {"parameters": dict(parameters), **rest}} if "$ref" in str(parameters):
            return schema | {"function": rest | {"parameters": _written_out(parameters)}}
    return schema


def _written_out(root: dict[str, Any]) -> dict[str, Any]:
    """The schema with each type in its place, since many templates follow neither "$ref" nor an optional's "anyOf"."""

    def expand(part: Any, inside: tuple[str, ...]) -> Any:
        match part:
            case {"$ref": str(reference), **rest} if reference not in inside and referred(reference, root):
                return expand(referred(reference, root) | rest, (*inside, reference))
            case {"anyOf": [dict(only), {"type": "null"}], **rest}:
                given = {key: value for key, value in rest.items() if value is not None}  # gptoss raises on a null.
                return expand(only | {"nullable": True} | given, inside)
            case {"allOf": [dict(only)], **rest}:
                return expand(only | rest, inside)
            case dict():
                return {key: expand(value, inside) for key, value in part.items()}
            case list():
                return [expand(item, inside) for item in part]
        return part

    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    schema = expand({key: value for key, value in root.items() if key not in definitions}, ("#",))
    return schema | definitions if "$ref" in str(schema) else schema  # A type that holds itself still needs them.


def referred(reference: str, root: Any) -> dict[str, Any]:
    """The part of a schema that a "$ref" names, which is empty if there is none."""
    for key in reference.split("/")[1:]:
        root = root.get(key) if isinstance(root, dict) else None
    return root if isinstance(root, dict) else {}


def _unbound(tool: Callable[..., Any]) -> Callable[..., Any]:
    """The function behind a method. All episodes share it, so it is the key of the caches below."""
    return getattr(tool, "__func__", tool)


@lru_cache(CACHED_TOOLS)
def _arguments_model(function: Callable[..., Any], is_method: bool) -> Any:
    """A pydantic model of the function's arguments. It gives their schema, and checks a call."""
    import pydantic

    parameters = list(inspect.signature(function, eval_str=True).parameters.values())
    if is_method:
        parameters = parameters[1:]  # The first is `self`.
    fields: dict[str, Any] = {}
    for parameter in parameters:
        name = parameter.name
        if parameter.annotation is parameter.empty:
            raise UserError(f'tool {function.__name__}: give the argument "{name}" a type annotation.')
        default = ... if parameter.default is parameter.empty else parameter.default  # `...` means required.
        # The alias frees an argument to be called "schema" or "json", which pydantic's models use themselves.
        fields[f"argument_{name}"] = (parameter.annotation, pydantic.Field(default, alias=name))
    config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return pydantic.create_model(function.__name__, __config__=config, **fields)


@lru_cache(CACHED_TOOLS)
def _function_schema(function: Callable[..., Any], is_method: bool) -> dict[str, Any]:
    import docstring_parser

    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    described = {parameter.arg_name: parameter.description for parameter in docstring.params}
    schema = _written_out(_arguments_model(function, is_method).model_json_schema())
    for name, argument in schema["properties"].items():
        argument.pop("title", None)
        argument["description"] = described.get(name) or argument.get("description", "")
    parameters = {"type": "object", "properties": schema["properties"], "required": schema.get("required", [])}
    if "$defs" in schema:
        parameters["$defs"] = schema["$defs"]
    description = (docstring.description or "").strip()
    about = {"name": function.__name__, "description": description, "parameters": parameters}
    return {"type": "function", "function": about}


def _checked_arguments(tool: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments, converted to the tool's types. A ValueError tells the model what is wrong with them."""
    import pydantic

    model = _arguments_model(_unbound(tool), inspect.ismethod(tool))
    try:
        parsed = model(**arguments)
    except pydantic.ValidationError as error:
        problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()]
        raise ValueError("; ".join(problems)) from None
    return {name.removeprefix("argument_"): value for name, value in parsed}


def total_of(parts: Mapping[str, Any], method: str = "score") -> Any:
    for name in ("score", "reward"):
        if name in parts:
            return parts[name]
    given = [value for value in parts.values() if value is not None]
    if given:
        with suppress(TypeError):
            return sum(given)
    raise UserError(f"the parts that {method}() returns must be numbers, not {parts!r:.80}.")


class ToolEnv(Env):
    """An env of tools: set `tools`, and write `reset` and `score`. The first reply without a call ends the episode."""

    max_result_chars = 8000
    _calls = 0
    _errors = 0

    def score(self, reply: Reply) -> Any:
        """The reward for the final reply, or a dict of named parts. May be async.

        The parts are logged, and the reward is their sum. One named "score" or "reward" is that total already.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a score(reply) method")

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        """The result of a call to a tool that `tools` gives as a schema, such as an MCP server's. May be async.

        The arguments are as the model wrote them. An exception becomes an error result, unless it is `Unavailable`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a call_tool(name, arguments) method")

    async def step(self, reply: Reply) -> Step:
        if not reply.tool_calls:
            return await self._scored(reply)
        # Every call ends before one's failure is raised, so that none is still running when the env is closed.
        results: list[Any] = await asyncio.gather(*map(self._answer, reply.tool_calls), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        self._calls += len(results)
        return Step(observation=results, metrics={"tool_calls": self._calls, "tool_errors": self._errors})

    async def cut_short(self, stop_reason: str) -> Step | None:
        """An empty reply is scored, so that stalling earns no more than a wrong answer."""
        has_score = _unbound(self.score) is not ToolEnv.score  # An env with a `step` of its own needs none.
        return await self._scored(Reply("", "")) if has_score else None

    async def _scored(self, reply: Reply) -> Step:
        metrics: dict[str, float] = {"tool_calls": self._calls, "tool_errors": self._errors}
        reward = await call_from_async(self.score, reply)
        if isinstance(reward, Mapping):
            metrics |= reward
            reward = total_of(reward)
        return Step(reward=reward, done=True, metrics=metrics)

    async def _answer(self, call: ToolCall) -> Message:
        """The tool message for a call. An error becomes its text, so that the model can try again."""
        try:
            result = await self._run(call)
            if parts := _as_image_parts(result):
                return {"role": "tool", "name": call.name, "tool_call_id": call.id, "content": parts}
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except Unavailable:
            raise
        except Exception as error:
            self._errors += 1
            text = without_secrets(f"Error: {type(error).__name__}: {error}")
        if len(text) > self.max_result_chars:
            text = f"{text[: self.max_result_chars]}\n[cut at {self.max_result_chars} of {len(text)} characters]"
        return {"role": "tool", "name": call.name, "tool_call_id": call.id, "content": text}

    async def _run(self, call: ToolCall) -> Any:
        tools = {tool.__name__: tool for tool in self.tools if callable(tool)}
        if call.error:
            raise ValueError(call.error)
        schemas = _schema_names(self)
        if call.name in schemas:
            return await call_from_async(self.call_tool, call.name, call.arguments)
        if call.name not in tools:
            raise ValueError(f'no tool "{call.name}". The tools are: {", ".join([*tools, *schemas])}')
        tool = tools[call.name]
        return await call_from_async(tool, **_checked_arguments(tool, call.arguments))


def _as_image_parts(result: Any) -> list[Any]:
    """A result that shows images, as parts. It may be a PIL image, an image part, or a list of those and of text."""
    parts = []
    for item in result if isinstance(result, list | tuple) else [result]:
        if isinstance(item, str):
            parts.append({"type": "text", "text": item})
        elif hasattr(item, "getpixel"):
            parts.append({"type": "image", "image": item})
        elif isinstance(item, dict) and (item.get("type") == "text" or ("type" in item and is_image_part(item))):
            parts.append(item)
        else:
            return []
    return parts if any(is_image_part(part) and image_part(part)["image"] is not None for part in parts) else []


def _schema_names(env: ToolEnv) -> list[str]:
    """The tools that have only a schema, and no function."""
    functions = [tool.__name__ for tool in env.tools or () if callable(tool)]
    names = [str(tool_schema(tool)["function"].get("name")) for tool in env.tools or () if not callable(tool)]
    return [name for name in names if name not in functions]


def refuse_unserved_schemas(env: Env) -> None:
    if not isinstance(env, ToolEnv):
        return
    for method in ("call_tool", "step", "_answer", "_run"):
        if _unbound(getattr(env, method)) is not getattr(ToolEnv, method):
            return  # The env answers calls in a way of its own.
    for name in _schema_names(env):
        raise UserError(
            f'{type(env).__name__} shows the tool "{name}" as a schema, and nothing runs it. '
            "Give the env a method call_tool(name, arguments), or list a function in its place."
        )


async def call_from_async(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a sync or async function. It gets a thread, except in a worker, whose loop no other episode needs."""
    if in_worker:
        result = function(*args, **kwargs)
    else:
        result = await asyncio.to_thread(function, *args, **kwargs)
    if inspect.isawaitable(result):
        return await result
    return result
