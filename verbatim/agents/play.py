"""Playing an episode whose env is an agent, on the same sampler as any other. Start at `play_agent`."""

import asyncio
import copy
import inspect
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from envs.base import Message, Reply, Row, Step, image_sources
from envs.tools import total_of
from episode import Context, Episode, Request, Turn, TurnIds, count_common, to_bytes
from verbatim.agents.chat_api import Answer, Choice, ModelCall, Refusal
from verbatim.agents.server import AgentLine, episode_over, server_on
from verbatim.check import hash_ids
from verbatim.console import say
from verbatim.data.tasks import content_hash
from verbatim.redaction import without_secrets
from verbatim.sampling.conversation import Key, RolloutConfig
from verbatim.sampling.sampler import Sampler
from verbatim.user_error import UserError
from verbatim.workers.calls import checked_step, run_agent
from verbatim.workers.threads import EnvFailed, Worker

# ---- The agent's calls as an episode. A call that extends an earlier one joins its conversation ----


@dataclass(eq=False)
class _Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]]


@dataclass
class _Reply:
    conversation: _Conversation
    place: int  # among its messages
    ids: TurnIds


class CallHistory:
    """The calls that have been answered. Each is a turn at once, and `finish` lays out the episode's messages."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._conversations: list[_Conversation] = []
        self._replies: list[_Reply] = []  # one for each turn
        self.changed_replies = 0
        self.branch_tokens = 0

    def add(self, turn: Turn, messages: list[Message], tools: list[dict[str, Any]], reply: Message) -> None:
        self._episode.add_turn(turn)
        conversation = self._conversation_of(messages, tools)
        conversation.messages += [*messages[len(conversation.messages) :], reply]
        self._replies.append(_Reply(conversation, len(messages), turn.ids))

    def all_messages(self) -> list[Message]:
        return [message for conversation in self._conversations for message in conversation.messages]

    def messages_through(self, turn_number: int) -> list[Message]:
        """A turn's context, and its reply."""
        reply = self._replies[turn_number]
        return reply.conversation.messages[: reply.place + 1]

    def count_branch(self, messages: list[Message], prompt: bytes) -> None:
        """If the last reply in `messages` is ours and has other ids now, count the tokens that only it still needs."""
        places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        costs = []
        for reply in self._replies:
            if [reply.place] == places[-1:] and reply.conversation.messages[: reply.place] == messages[: reply.place]:
                computed = reply.ids.length - 1  # The last id is only a target.
                costs.append(computed - count_common(reply.ids.between(0, computed), prompt))
        if min(costs, default=0):
            self.changed_replies += 1
            self.branch_tokens += min(costs)

    def finish(self) -> None:
        episode = self._episode
        starts = {}
        tool_places = {}
        for conversation in self._conversations:
            starts[conversation] = len(episode.messages)
            episode.messages += conversation.messages
            for tool in conversation.tools:
                if tool not in episode.tools:
                    episode.tools.append(tool)
            tool_places[conversation] = [episode.tools.index(tool) for tool in conversation.tools]
        for reply in self._replies:
            start = starts[reply.conversation]
            episode.contexts.append(Context(start, start + reply.place, tool_places[reply.conversation]))

    def _conversation_of(self, messages: list[Message], tools: list[dict[str, Any]]) -> _Conversation:
        for conversation in reversed(self._conversations):
            if conversation.messages == messages[: len(conversation.messages)] and conversation.tools == tools:
                return conversation
        self._conversations.append(_Conversation([], tools))
        return self._conversations[-1]


# ---- From the agent's calls to requests for the engine, and from their turns to its answers ----

_said: set[str] = set()  # Each note is given once.


class AgentSession:
    """The sampling of one agent's calls. Seeds derive from `key`, the episode's. `template` is a `ChatTemplate`."""

    def __init__(
        self, history: CallHistory, key: Key, env: Worker, sampler: Sampler, template: Any, settings: RolloutConfig
    ) -> None:
        self._history = history
        self._key = key
        self._env = env
        self._sampler = sampler
        self._template = template
        self._settings = settings
        self._under_way: set[asyncio.Future[list[Turn]]] = set()  # The replies of each call that is being sampled.
        self._draws: Counter[int] = Counter()  # How many replies each distinct request has had.
        self._answers: dict[str, tuple[int, int]] = {}  # By id: its turn, and how many instructions it had.
        self._turn_count = 0
        self._calls = 0
        self._parallel_calls = 0
        self._ignored_settings = 0
        self.limit: Refusal | None = None  # It is set while the newest call is one that a limit refused.
        self.full_contexts: list[Refusal] = []  # Each refusal of a call that was too long.

    async def answer(self, call: ModelCall) -> Answer | Refusal:
        """Sample the call's replies, and record each as a turn."""
        await self._sampler.pause()
        max_turns = self._settings.max_turns
        if self._calls == max_turns:
            self.limit = Refusal(f"the episode has made all {max_turns} calls of --max-turns.", "max_turns")
            if self._under_way:  # That refusal may end the agent, and the calls within the limit would be lost.
                await asyncio.wait(self._under_way)
            return self.limit
        try:
            messages = self._with_pictures([*call.instructions, *self._earlier_messages(call), *call.messages])
            requests = self._requests(call, messages)
        except Refusal as refusal:
            return refusal
        replies = asyncio.gather(*(self._sampler.sample(request, self._key) for request in requests))
        self._under_way.add(replies)
        try:
            turns = await replies
        finally:
            self._under_way.remove(replies)
        if self._env.newest_call.is_over:
            return episode_over()  # The agent has ended without this answer, so it had no part in the reward.

        choices = [self._choice(turn, call, request.seed) for turn, request in zip(turns, requests, strict=True)]
        answer = Answer(f"{requests[0].seed:016x}", int(time.time()), turns[0].ids.prompt_length, choices)
        self._answers[answer.id] = (self._turn_count, len(call.instructions))
        for turn, choice in zip(turns, choices, strict=True):
            turn.role = call.role
            turn.trained = call.trained
            self._history.add(turn, messages, call.tools, choice.message)
            self._turn_count += 1
        return answer

    def metrics(self) -> dict[str, float]:
        return {
            "endpoint_calls": self._calls,
            "endpoint_parallel_calls": self._parallel_calls,
            "endpoint_ignored_settings": self._ignored_settings,
            "endpoint_changed_replies": self._history.changed_replies,
            "endpoint_branch_tokens": self._history.branch_tokens,
        }

    def _requests(self, call: ModelCall, messages: list[Message]) -> list[Request]:
        settings = self._settings
        prompt = self._prompt(call, messages)
        room = settings.room_after(len(prompt))
        if room < 1:
            raise self._full_context(len(prompt))
        self._count(call)
        self._history.count_branch(messages, to_bytes(prompt))

        max_tokens = min(call.max_tokens or room, room)
        # A seed comes from what is asked, and not from when, so the order of calls in parallel does not change it.
        images = getattr(prompt, "images", ())
        identity = content_hash([len(prompt), hash_ids(prompt), max_tokens, call.stop, call.samples, *images])
        if call.role:
            identity = content_hash([identity, call.role])
        requests = []
        for _ in range(call.samples):
            seed = content_hash([*self._key, identity, self._draws[identity]]) >> 1
            self._draws[identity] += 1
            requests.append(Request(prompt, max_tokens, seed, settings.temperature, settings.top_p, call.stop, images))
        return requests

    def _earlier_messages(self, call: ModelCall) -> list[Message]:
        if call.previous_answer is None:
            return []
        if call.previous_answer not in self._answers:
            raise Refusal("this episode has no such response.", "previous_response_not_found", "previous_response_id")
        turn_number, instruction_count = self._answers[call.previous_answer]
        return self._history.messages_through(turn_number)[instruction_count:]

    def _with_pictures(self, messages: list[Message]) -> list[Message]:
        if not image_sources(messages):
            return messages
        from verbatim.pictures import with_pictures

        try:
            return with_pictures(messages, self._history.all_messages())
        except UserError as error:
            raise Refusal(str(error), "invalid_image", param="messages") from None

    def _prompt(self, call: ModelCall, messages: list[Message]) -> list[int]:
        """The ids of a call's prompt. A last message of the assistant's is a finished one here, as it is for OpenAI."""
        template = _with_variables(self._template, call.template_kwargs)
        try:
            if call.tools:
                template.checked_tool_format()
            text = template.render(messages, call.tools)
            least_count = template.codec.count_if_far_over(text, self._settings.max_context_tokens)
            if least_count:
                raise self._full_context(least_count)
            return self._template.encode(text, messages)
        except UserError as error:
            raise Refusal(str(error), param="messages") from None
        except (RecursionError, TypeError) as error:
            raise Refusal(f"the messages cannot be rendered: {error}", param="messages") from None

    def _full_context(self, prompt_length: int) -> Refusal:
        self.limit = _context_is_full(self._settings.max_context_tokens, prompt_length)
        self.full_contexts.append(self.limit)
        return self.limit

    def _count(self, call: ModelCall) -> None:
        self.limit = None
        self._calls += 1
        if self._under_way:
            self._parallel_calls += 1
        if call.ignored:
            self._ignored_settings += 1
            say_once(
                "ignored",
                f"note: the agent sets {', '.join(call.ignored)}. The endpoint ignores such settings, since the "
                "trainer must see what was sampled. endpoint_ignored_settings counts the calls that have any.",
            )

    def _choice(self, turn: Turn, call: ModelCall, seed: int) -> Choice:
        template = self._template
        tools = call.tools if call.reads_calls else None
        stop = [*self._settings.stop, *call.stop]
        reply, _ = template.parse(turn, tools, stop)
        if any(one.error for one in reply.tool_calls):
            reply, _ = template.parse(turn, None, stop)  # The API has no form for a broken call but text.
        reasoning_tokens = len(template.codec.encode(reply.reasoning, continues=True)) if reply.reasoning else 0
        message = _as_message(reply, call.stop, seed)
        count = turn.sampled_count
        return Choice(message, turn.finish_reason == "length", count, min(reasoning_tokens, count))


def _with_variables(template: Any, variables: dict[str, Any]) -> Any:
    """The template with a call's `chat_template_kwargs` over its own. Like messages, they forge no control token."""
    if not variables:
        return template
    for name in inspect.signature(template.tokenizer.apply_chat_template).parameters:
        if name in variables:
            message = f"chat_template_kwargs cannot set {name}, which is an argument of apply_chat_template itself."
            raise Refusal(message, param="chat_template_kwargs")
    changed = copy.copy(template)
    try:
        changed.kwargs = template.kwargs | template.guard(variables)
    except RecursionError:
        raise Refusal("chat_template_kwargs is nested too deeply.", param="chat_template_kwargs") from None
    return changed


def _as_message(reply: Reply, stop_strings: list[str], seed: int) -> Message:
    message: Message = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    # OpenAI's API leaves out the stop string that ended a reply. It is still trained.
    last_part = "reasoning_content" if reply.reasoning and not reply.content else "content"
    for stop in sorted(stop_strings, key=len, reverse=True):  # One may be the end of another.
        if reply.text.endswith(stop):
            message[last_part] = message[last_part].removesuffix(stop.strip()).rstrip()
            break
    for index, call in enumerate(reply.tool_calls):
        id = f"c{(seed + index) % 10**8:08d}"  # It does not depend on the order of calls, since prompts may show it.
        function = {"name": call.name, "arguments": call.arguments}
        message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function})
    return message


def _context_is_full(limit: int, length: int) -> Refusal:
    """The refusal of a prompt that is too long. Agent libraries know it by its code, or by these very words."""
    message = f"This model's maximum context length is {limit} tokens. However, your messages have {length} tokens."
    return Refusal(message, "context_length_exceeded", param="messages")


def say_once(name: str, note: str) -> None:
    if name not in _said:
        _said.add(name)
        say(note)


# ---- Playing the episode ----

_STOP_REASONS = {"max_turns": "max_turns", "context_length_exceeded": "context"}  # By the code of a refusal.


async def play_agent(
    episode: Episode, row: Row, key: Key, env: Worker, sampler: Sampler, template: Any, settings: RolloutConfig
) -> None:
    """Run the agent, and sample a turn for each call that it makes to the endpoint."""
    history = CallHistory(episode)
    session = AgentSession(history, key, env, sampler, template, settings)
    line = AgentLine(env, session.answer)
    try:
        with server_on(settings.agent_host).opened(line) as endpoint:
            returned = await env.call(run_agent, row, endpoint)
    except EnvFailed as error:
        _conclude(episode, session, error, has_returned=False)
    else:
        _conclude(episode, session, _outcome(returned, episode), has_returned=True)
    finally:
        history.finish()
        episode.metrics |= session.metrics() | {"endpoint_retries": line.retries}


def _conclude(episode: Episode, session: AgentSession, outcome: Step | UserError, has_returned: bool) -> None:
    """End the episode. An agent that a limit has stopped has run out, as any episode may, however it then ends.

    If that were a failure, running out would never be penalised.
    """
    limit = session.limit
    if not limit and has_returned and not episode.turns:
        raise UserError("the agent made no call to the model. Give its client the endpoint's URL and key.")
    if not limit and isinstance(outcome, UserError):
        limit = _earlier_refusal(outcome, session)
        if not limit:
            raise outcome
    episode.stop_reason = _STOP_REASONS[str(limit.code)] if limit else "done"
    if limit and not episode.turns:
        say_once("skipped", f"note: an agent's first call was refused, so its episode is skipped. {limit.message}")
    elif isinstance(outcome, Step):
        episode.add_late_step(outcome)
    else:
        last_line = str(outcome).rpartition("\n")[2]
        say_once("ran out", f"note: an agent that runs out of turns or context with no reward scores 0: {last_line}")


def _outcome(returned: Any, episode: Episode) -> Step | UserError:
    """The agent's reward, or the reason why what it returned is none."""
    try:
        return checked_step(_as_step(returned, episode), "run")
    except UserError as invalid:
        return invalid


def _as_step(returned: Any, episode: Episode) -> Step:
    if isinstance(returned, Step):
        return returned
    if not isinstance(returned, Mapping):
        return Step(returned)
    if any(turn.role in returned for turn in episode.turns if turn.role):
        return Step(role_rewards=dict(returned))
    metrics = {without_secrets(str(name)): value for name, value in returned.items()}
    return Step(total_of(returned, "run"), metrics=metrics)


def _earlier_refusal(error: UserError, session: AgentSession) -> Refusal | None:
    """The refusal of a full context that the error came of, though a later call was accepted.

    The endpoint cannot tell whether that call ran in parallel or the agent had compacted. Only the last error can.
    """
    last_error = str(error).rpartition("Traceback (most recent call last):")[2]
    for refusal in session.full_contexts:
        last_words = refusal.message[-20:]  # They have no quote that a repr would escape.
        if last_words in last_error or str(refusal.code) in last_error:
            return refusal
    return None
