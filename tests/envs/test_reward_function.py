"""Reward functions get what their own trainer would give them, through a real rollout."""

import asyncio
import json
import sys
import textwrap
from functools import partial

import pytest
import scripted
from runs import train, write_jsonl
from scripted import ScriptedEngine, make_tokenizer, play, play_all, sample_of
from servers import serve

import envs
from chat_template import ChatTemplate
from envs import Env, Reply, ToolEnv
from envs.reward_function import reward_function_env
from verbatim.data.tasks import Task, content_hash, load_tasks
from verbatim.loading import import_source
from verbatim.user_error import UserError

ASK = [{"role": "user", "content": "2 + 2?"}]
TEMPLATE = ChatTemplate(make_tokenizer())


class ReplyForEach(ScriptedEngine):
    """`replies` holds a text for the seed of each request."""

    def _advance(self, requests):
        samples = {}
        for id, request in requests.items():
            ids = ids_of(self.replies[request.seed])
            samples[id] = sample_of(request, ids, "stop")
        return samples


def ids_of(text):
    return [*TEMPLATE.tokenizer.encode(text, add_special_tokens=False), TEMPLATE.end_of_turn["user"]]


def play_groups(tasks, replies):
    """One group for each task, with an episode for each reply."""
    by_seed = {}
    for group in range(len(tasks)):
        for sample, reply in enumerate(replies):
            by_seed[content_hash([0, 1, group, sample, 0]) >> 1] = reply
    return scripted.play_groups(tasks, len(replies), ReplyForEach(TEMPLATE, by_seed), TEMPLATE)


def play_rows(env, rows, replies, **options):
    return play_groups([Task(env, partial(envs.load(env), **options), row, options) for row in rows], replies)


def rewards(episodes):
    assert [episode.error for episode in episodes] == [None] * len(episodes)
    return [episode.reward for episode in episodes]


def module_of(env):
    return import_source(env.rpartition(":")[0])


@pytest.fixture
def write(tmp_path):
    def write(code, name="reward", file="reward.py"):
        path = tmp_path / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(code))
        return f"{path}:{name}"

    return write


SHORTEST = """
    def reward(completions, **columns):
        least = min(map(len, completions))
        return [float(len(text) == least) for text in completions]
"""


def test_a_trl_function_sees_its_whole_group(write):
    assert rewards(play_rows(write(SHORTEST), [{"prompt": "Be brief."}], ["No.", "Well, no."])) == [1, 0]


def test_a_trl_function_gets_every_keyword_of_trl(write):
    env = write("""
        seen = {}
        def reward(**keywords):
            seen.update(keywords)
            keywords["log_metric"]("half", 0.25)
            keywords["log_metric"]("half", 0.75)
            keywords["log_extra"]("place", [1, 2])
            return [0, 0]
    """)
    episodes = play_rows(env, [{"prompt": ASK, "level": 3}], ["4", "five"])
    seen = module_of(env).seen
    assert seen.keys() == {
        "prompts",
        "completions",
        "completion_ids",
        "level",
        "trainer_state",
        "log_metric",
        "log_extra",
    }
    assert seen["prompts"] == [ASK, ASK] and seen["level"] == [3, 3]
    assert seen["completions"] == [[{"role": "assistant", "content": text}] for text in ("4", "five")]
    assert seen["completion_ids"] == [ids_of("4"), ids_of("five")]
    assert [episode.metrics for episode in episodes] == [{"half": 0.5, "place": 1}, {"half": 0.5, "place": 2}]


@pytest.mark.slow
def test_training_gives_the_step_and_the_weights(write, tiny_model, tmp_path):
    env = write("""
        def ramp(completions, trainer_state, log_metric, **columns):
            log_metric("last", trainer_state.max_steps)
            return [1.0 + trainer_state.global_step for _ in completions]
        def compute_score(solution_str):
            return 4
        reward = [ramp, compute_score]
    """)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Talk."}])
    options = ["--data", data, "--steps", 2, "--group-size", 2, "--reward-weights", 10, 0.5]
    steps = train(tiny_model(), tmp_path / "run", "--env", env, *options, env=None)
    assert [step["env/reward/reward"] for step in steps] == [12, 22]
    assert [step["env/reward/ramp"] for step in steps] == [1, 2]
    assert steps[0]["env/reward/last"] == 2
    with pytest.raises(UserError, match="one for each of: ramp, compute_score"):
        envs.load(env).check_reward_weights([1])

    options = ["--data", data, "--steps", 1, "--group-size", 2, "--reward-weights", 3]
    alone = env.replace(":reward", ":compute_score")
    (step,) = train(tiny_model(), tmp_path / "alone", "--env", alone, *options, env=None)
    assert step["env/compute_score/reward"] == 12


def test_none_means_that_a_row_is_not_this_functions(write):
    env = write("""
        def sums(completions, kind, **columns):
            return [1.0 if k == "sum" else None for k in kind]
        async def poems(completions, kind, **columns):
            return [2.0 if k == "poem" else None for k in kind]
        reward = [sums, poems]
    """)
    rows = [{"prompt": "?", "kind": kind} for kind in ("sum", "poem", "joke")]
    for name in (env, env.replace(":reward", ":sums,poems")):
        summed, rhymed, unscored = play_rows(name, rows, ["ok"])
        assert rewards([summed, rhymed]) == [1, 2]
        assert (summed.metrics, rhymed.metrics) == ({"sums": 1}, {"poems": 2})
        assert unscored.failed and "gave None" in unscored.error


def test_options_go_to_each_function_that_takes_them_and_namesakes_are_logged_apart(write):
    env = write("""
        from functools import partial
        def flat(completions, value, bonus=0):
            return [value + bonus] * len(completions)
        class Scaled:
            async def __call__(self, completions, scale=1):
                return (scale for _ in completions)
        reward = [partial(flat, value=1), partial(flat, value=2), Scaled()]
    """)
    (episode,) = play_rows(env, [{"prompt": "?"}], ["ok"], bonus=10, scale=100)
    assert episode.reward == 123 and episode.metrics == {"flat": 11, "flat_2": 12, "Scaled": 100}
    with pytest.raises(TypeError, match="takes no argument typo"):
        envs.load(env)(typo=1)


@pytest.mark.parametrize(
    "code",
    [
        "def reward(data_sources, solution_strs, ground_truths, extra_infos):\n"
        "    return [float(text == truth) for text, truth in zip(solution_strs, ground_truths)]",
        "def reward(solution_strs, ground_truths, **rest):\n"
        "    return [{'score': text == truth} for text, truth in zip(solution_strs, ground_truths)]",
        "import torch\ndef reward(queries, prompts, labels):\n"
        "    return torch.tensor([float(q[len(p):] == label) for q, p, label in zip(queries, prompts, labels)])",
        "import torch\ndef reward(queries, prompts, labels, **rest):\n"
        "    right = torch.tensor([float(q.endswith(label)) for q, label in zip(queries, labels)])\n"
        "    return {'rewards': right, 'scores': right, 'extra_logs': {'mean': right.mean()}}",
    ],
    ids=["verl batch", "verl dicts", "openrlhf", "openrlhf dict"],
)
def test_other_signatures(write, code):
    row = {"prompt": ASK, "reward_model": {"ground_truth": "4"}}
    assert rewards(play_rows(write(code), [row], ["5", "4", "6"])) == [0, 1, 0]


def test_a_wrong_number_of_rewards_fails_the_group(write):
    episodes = play_rows(write("def reward(completions): return [1, 2]"), [{"prompt": "?"}], ["a", "b", "c"])
    assert all("2 rewards for 3 completions" in episode.error for episode in episodes)


def test_the_error_about_string_completions_names_the_switch_that_gives_messages(write):
    env = write("def reward(completions, **columns): return [float(c[0]['content'] == '4') for c in completions]")
    rows = [{"problem": "2 + 2?", "solution": "4"}]
    assert '"as_messages": true' in play_rows(env, rows, ["4"])[0].error
    assert rewards(play_rows(env, rows, ["4", "5"], as_messages=True)) == [1, 0]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_null_cells_arrive_as_none(write, tmp_path, suffix):
    import pandas

    path = tmp_path / f"rows.{suffix}"
    rows = [{"prompt": "a", "hint": "x"}, {"prompt": "b"}]
    if suffix == "jsonl":
        write_jsonl(path, rows)
    else:
        getattr(pandas.DataFrame(rows), f"to_{suffix}")(path, index=False)
    env = write("def reward(completions, hint): return [float(each is None) for each in hint]")
    tasks = load_tasks(["train"], env, {}, str(path), None)["train"]
    assert rewards(play_groups(tasks.sample(-1), ["ok"])) == [0, 1]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_columns_arrive_under_the_files_spelling_and_prompts_have_their_system_message(write, tmp_path, suffix):
    row = {"Prompt": "2 + 2?", "System": "Be brief.", "Level": "3", "Final Answer": "4", "Choices": "4 or 5"}
    write_jsonl(tmp_path / "rows.jsonl", [row])
    (tmp_path / "rows.csv").write_text(f"{','.join(row)}\n{','.join(row.values())}\n")
    env = write("""
        seen = {}
        def reward(prompts, completions, final_answer, choices, **columns):
            seen.update(columns, prompts=prompts)
            return [float(text == answer) for text, answer in zip(completions, final_answer)]
    """)
    tasks = load_tasks(["train"], env, {}, str(tmp_path / f"rows.{suffix}"), None)["train"]
    assert rewards(play_groups(tasks.sample(-1), ["4", "5"])) == [1, 0]
    seen = module_of(env).seen
    assert seen["prompts"] == ["Be brief.\n\n2 + 2?"] * 2 and seen["Level"] == ["3", "3"] and "level" not in seen

    play_rows(env, [row], ["4"], as_messages=True)
    assert seen["prompts"] == [[{"role": "system", "content": "Be brief."}, *ASK]]


def test_an_empty_answer_is_refused_unless_it_is_verls_own():
    env = reward_function_env(lambda solution_str, ground_truth: 1)
    with pytest.raises(ValueError, match='"answer" is empty'):
        env.check({"prompt": "?", "answer": None, "label": "3"})
    with pytest.raises(ValueError, match='"label" is empty'):
        reward_function_env(lambda queries, labels: [1]).check({"prompt": "?", "answer": "3", "label": None})
    env.check({"prompt": "?", "reward_model": {"ground_truth": ""}})
    reward_function_env(lambda solution_str: 1).check({"prompt": "?", "answer": None})


def test_an_env_that_a_program_or_another_env_steps_gives_its_reward_at_once():
    base = reward_function_env(lambda completions, scale=1: [scale * len(text) for text in completions])
    row = {"prompt": "?"}

    class Wraps(Env):
        def reset(self, task):
            self.inner = base()
            return self.inner.reset(task)

        def step(self, reply):
            return self.inner.step(reply)

    direct = base()
    direct.reset(row)
    assert asyncio.run(direct.step(Reply("abc", "abc"))).reward == 3
    assert rewards([play_all(make, [row], ["abc"])[0][0] for make in (partial(base, scale=10), Wraps)]) == [30, 3]


@pytest.mark.parametrize("has_init", [True, False])
def test_files_with_relative_imports_load(write, has_init):
    folder = "envs" if has_init else "loose"  # The first is the name of a package of ours too.
    if has_init:
        write("", file=f"{folder}/__init__.py")
    write("BONUS = 5", file=f"{folder}/common.py")
    write("from ..common import BONUS", file=f"{folder}/inner/helper.py")
    code = "from .helper import BONUS\nfrom .. import common\ndef reward(solution_str): return BONUS + common.BONUS"
    assert rewards(play_rows(write(code, file=f"{folder}/inner/reward.py"), [{"prompt": "?"}], ["ok"])) == [10]


def test_a_module_in_the_working_folder_loads_by_name(write, tmp_path, monkeypatch):
    write(SHORTEST, file="my_scoring/lengths.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert rewards(play_rows("my_scoring.lengths:reward", [{"prompt": "?"}], ["long", "a"])) == [0, 1]
    with pytest.raises(UserError, match='no module "my_scoring.absent"'):
        envs.load("my_scoring.absent:reward")


@pytest.mark.slow
def test_math_verify_scores_right_though_its_errors_are_caught(write):
    env = write("""
        from math_verify import parse, verify
        def reward(data_source, solution_str, ground_truth, extra_info=None):
            try:
                return float(verify(parse(f"${ground_truth}$"), parse(solution_str)))
            except Exception:
                return 0.0
    """)
    row = {"prompt": ASK, "solution": r"\frac{1}{2}"}
    assert rewards(play_rows(env, [row], [r"$\boxed{0.5}$", r"$\boxed{2}$"])) == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_only_the_function_that_sets_an_alarm_moves_and_its_alarm_rings(write, kind):
    env = write(f"""
        import time
        from signal import SIGALRM, setitimer, signal
        calls = []
        def counts(completions):
            calls.append(len(completions))
            return [10] * len(completions)
        def ring(*details):
            raise TimeoutError
        def rings():
            try:
                signal(SIGALRM, ring)
                setitimer(0, 0.01)
                time.sleep(30)
            except TimeoutError:
                return 1
            except:
                return 0
        {kind} timed(completions, log_metric, trainer_state):
            log_metric("epochs", trainer_state.epoch + 1)
            return [rings() if text == "slow" else 2 for text in completions]
        reward = [counts, timed]
    """)
    assert rewards(play_rows(env, [{"prompt": "?"}], ["quick"])) == [12]
    episodes = play_rows(env, [{"prompt": "?"}], ["quick", "slow"])
    assert rewards(episodes) == [12, 11] and episodes[0].metrics["epochs"] == 1
    assert module_of(env).calls == [1, 2]


def test_a_function_with_no_alarm_runs_here_once_for_each_reply_and_all_at_once(write):
    env = write("""
        import signal, threading
        together = threading.Barrier(6, timeout=30)
        seen = []
        def reward(solution_str):
            try:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
            except ValueError:
                together.wait()
            seen.append(solution_str)
            return 1
    """)
    assert rewards(play_rows(env, [{"prompt": "?"}] * 2, ["a", "b", "c"])) == [1] * 6
    assert sorted(module_of(env).seen) == list("aabbcc")


@pytest.mark.slow
def test_all_of_trl_rewards_give_what_they_give_when_called_directly(write):
    trl_rewards = pytest.importorskip("trl.rewards")
    env = write("""
        from trl import rewards
        reward = [
            rewards.accuracy_reward,
            rewards.reasoning_accuracy_reward,
            rewards.think_format_reward,
            rewards.get_cosine_scaled_reward(100),
            rewards.get_repetition_penalty_reward(2),
            rewards.get_soft_overlong_punishment(60, 50),
        ]
    """)
    functions = module_of(env).reward
    assert len(functions) == len([name for name in trl_rewards.__all__ if not name.endswith("_rewards")])
    replies = [r"<think>Half.</think> $\boxed{0.5}$", r"no no no no no $\boxed{2}$"]
    episodes = play_rows(env, [{"prompt": ASK, "solution": r"$\frac{1}{2}$"}], replies)
    for function in functions:
        expected = function(
            completions=[[{"role": "assistant", "content": reply}] for reply in replies],
            completion_ids=[ids_of(reply) for reply in replies],
            solution=[r"$\frac{1}{2}$"] * 2,
        )
        assert expected[0] != expected[1]
        assert [episode.metrics[function.__name__] for episode in episodes] == expected
    assert rewards(play_rows("trl.rewards:think_format_reward", [{"prompt": ASK}], replies)) == [1, 0]


def test_the_judge_ranks_a_group_in_a_shuffled_order_that_a_rerun_repeats():
    orders = []

    def by_length(path, body):
        replies = json.loads(body["messages"][1]["content"])["replies"]
        orders.append(tuple(replies.values()))
        first, second, third, fourth = sorted(replies, key=lambda number: len(replies[number]))
        return {"choices": [{"message": {"content": f"**Ranking:** {first} > {second} = {third} > {fourth}."}}]}

    with serve(by_length) as url:
        for _ in range(2):
            episodes = play_rows(
                "judge", [{"prompt": ASK}] * 4, ["bb", "dddd", "a", "cc"], url=url, model="m", rank=True
            )
            assert rewards(episodes) == [0.5, 0, 1, 0.5] * 4
    assert len(set(orders)) > 1 and sorted(orders[:4]) == sorted(orders[4:])


def test_a_ranking_that_misses_a_reply_fails_the_group_and_a_lone_reply_is_graded():
    with serve(lambda path, body: {"choices": [{"message": {"content": "Ranking: 1 > 1\nScore: 3"}}]}) as url:
        options = {"url": url, "model": "m", "rank": True}
        episodes = play_rows("judge", [{"prompt": ASK}], ["a", "b"], **options)
        assert all("no ranking" in episode.error for episode in episodes)
        assert rewards(play_rows("judge", [{"prompt": ASK}], ["a"], **options)) == [0.3]


@pytest.mark.parametrize(("parts", "reward"), [({"right": 1, "style": 0.25}, 1.25), ({"score": 2, "right": 1}, 2)])
def test_a_tool_env_may_score_in_named_parts(parts, reward):
    class Parts(ToolEnv):
        def reset(self, task):
            return ASK

        def score(self, reply):
            return parts

    episode = play(Parts())
    assert episode.reward == reward and episode.metrics.items() >= parts.items()


def test_a_row_without_a_required_column_is_refused_unless_an_option_gives_it():
    env = reward_function_env(lambda completions, completion_ids, level, hint=None: [1.0])
    with pytest.raises(UserError, match="needs a column level"):
        env.check({"prompt": "?"})
    env.check({"prompt": "?", "level": None})
    env.check({"prompt": "?"}, level=2)
