"""Replies with tool calls, and the rewards that they earn."""

import json

ASK = [{"role": "user", "content": "What is 9 + 9?"}]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def rewards(episode):
    assert episode.error is None
    return [turn.reward for turn in episode.turns]
