"""An agent's calls as an episode. A call that extends an earlier one joins its conversation."""

from dataclasses import dataclass
from typing import Any

from envs import Message
from episode import Context, Episode, Turn
from verbatim.compact_ids import CompactIds, count_common
from verbatim.compact_turns import compact


@dataclass(eq=False)
class _Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]]


@dataclass
class _Reply:
    conversation: _Conversation
    place: int  # among its messages
    ids: CompactIds


class Record:
    """Turns go into the episode as they are answered. `finish` lays out its messages."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._conversations: list[_Conversation] = []
        self._replies: list[_Reply] = []  # one for each turn
        self.changed_replies = 0
        self.branch_tokens = 0

    def add(self, turn: Turn, messages: list[Message], tools: list[dict[str, Any]], reply: Message) -> None:
        before = self._replies[-1].ids if self._replies else None
        ids = turn.compact_ids(before)
        turn.rewritten = before is not None and ids.kept < before.length
        self._episode.turns.append(turn)
        compact(self._episode.turns, start=len(self._replies))

        conversation = self._conversation_of(messages, tools)
        conversation.messages += [*messages[len(conversation.messages) :], reply]
        self._replies.append(_Reply(conversation, len(messages), ids))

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
