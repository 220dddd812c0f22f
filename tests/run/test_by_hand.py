"""rollout.py --play."""

import io

import pytest
import runs

import rollout


@pytest.mark.parametrize(
    ("env", "typed", "expected"),
    [
        ("multiply", "1\\\n2\n", ["user: What is", "[reward 0]\nuser: ", "low"]),
        (
            "calculator_tools",
            '<tool_call>{"name": "calculate", "arguments": {"expression": "6*7"}}</tool_call>\n42\n',
            [
                "You can call these tools",
                "<tool_response>\n42\n",
                "[done: total reward 0, tool_calls 1, tool_errors 0]",
            ],
        ),
        ("count", "9\n", ["user: [image]How many", "user: [image]No."]),
    ],
)
def test_an_env_is_played_by_hand_with_no_model(env, typed, expected, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    runs.call(rollout.main, ["--env", env, "--play", "--model", "no/such-model"])
    output = capsys.readouterr().out
    assert [text for text in expected if text not in output] == [], output


def test_a_reward_function_scores_a_typed_reply(tmp_path, monkeypatch, capsys):
    (tmp_path / "size.py").write_text("def size(completions, **columns): return [len(text) for text in completions]")
    data = runs.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Say it."}])
    monkeypatch.setattr("sys.stdin", io.StringIO("abc\n"))
    runs.call(rollout.main, ["--env", f"{tmp_path}/size.py:size", "--data", data, "--play"])
    assert "[done: total reward 3" in capsys.readouterr().out
