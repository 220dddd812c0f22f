"""Reward models, colocated and on a pool."""

import asyncio
import copy
import re
import subprocess
import threading
import time
from contextlib import suppress

import pytest
import requests
import runs
import torch
from scripted import Observes, play
from servers import serve, with_slots
from tiny import make_tokenizer, save_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from verbatim.model_files import fetch
from verbatim.sampling.reward_model import Colocated, Pool
from verbatim.user_error import UserError
from verbatim.workers import remote
from verbatim.workers.threads import loop_on_thread

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    """Its tokenizer and template are not the policy's, and its pad id is its EOS."""
    tokenizer = make_tokenizer(special=("[user]", "[assistant]", "[x]"), eos="</s>", template=TEMPLATE)
    folder = tmp_path_factory.mktemp("scorer")
    return save_model(folder, "qwen3", AutoModelForSequenceClassification, tokenizer, num_labels=1)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(remote, "BACKOFF_SECONDS", 0)


def plain_score(folder, messages):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_tensors="pt")["input_ids"]
    return model.score(model.model(ids).last_hidden_state[0, -1]).item()


def scored(reward_model, episodes):
    episodes = copy.deepcopy(episodes)
    asyncio.run(reward_model.add_scores(episodes))
    return episodes


def conversations():
    replies = ["Paris.", "The capital of France is Paris, on the Seine.", "I like turtles. " * 60]
    return [play(Observes(opening="What is the capital of France?"), [reply], max_turn_tokens=999) for reply in replies]


def test_messages_are_rendered_with_its_own_template_and_scored_at_the_end_token(scorer):
    for episode in scored(Colocated("scorer", scorer, -2.0, torch.float32, torch.device("cpu")), conversations()):
        assert episode.reward == pytest.approx(1 - 2 * plain_score(scorer, episode.messages), abs=1e-4)


def test_a_training_step_adds_its_score_to_the_envs_reward(scorer, tiny_model, tmp_path):
    options = ["--reward-model", scorer, "--reward-model-weight", 0.5, "--steps", 1]
    (row,) = runs.train(tiny_model(), tmp_path, *options, env="Tied")
    assert row["reward/mean"] == pytest.approx(0.2 + 0.5 * row["env/Tied/reward_model"]) and row["policy/grad_norm"] > 0


def test_a_model_that_is_no_classifier_is_refused(tiny_model, tmp_path):
    with pytest.raises(UserError, match="must be a sequence-classification model"):
        runs.train(tiny_model(), tmp_path, "--reward-model", tiny_model())


def test_replicas_share_the_work_and_stand_in_for_one_that_fails(scorer):
    asked, broken = [], set()

    def replica(name):
        return lambda path, body: (
            asked.append(name) or (503 if name in broken else {"data": [{"probs": [len(body["input"])]}]})
        )

    with serve(replica("a")) as first, serve(replica("b")) as second:
        pool = Pool("scorer", scorer, 1.0, [first, second], 10)
        tokenizer = AutoTokenizer.from_pretrained(scorer)
        # The env gives 1, and these replicas score an episode by its length.
        expected = [1 + len(tokenizer.apply_chat_template(one.messages)["input_ids"]) for one in conversations()]
        assert [episode.reward for episode in scored(pool, conversations() + conversations())] == expected * 2
        assert sorted(asked) == ["a"] * 4 + ["b"] * 4
        broken.add("a")
        assert [episode.reward for episode in scored(pool, conversations())] == expected
        broken.add("b")
        asked.clear()
        (unscored,) = scored(pool, conversations()[:1])
        assert unscored.failed and re.search("gave up after 3 attempts.*HTTP 503", unscored.error)
        assert len(asked) == 6


def test_a_pool_that_does_not_answer_times_out_at_start_up(scorer):
    with serve(lambda path, body: time.sleep(0.3)) as url, pytest.raises(UserError, match="no answer in 0.05 s"):
        Pool("scorer", scorer, 1.0, [url], 0.05)


def scoring(score):
    return {"data": [{"probs": [score]}]}


ODD_SCORES = ["high", None, [1.0], {}, float("nan"), float("inf"), 10**400, 1e308]


@pytest.mark.parametrize(
    "odd", [*map(scoring, ODD_SCORES), "text", None, [], {"data": []}], ids=lambda odd: f"{odd!r:.30}"
)
def test_an_odd_answer_of_a_pool_fails_only_its_episode(scorer, odd):
    with serve(lambda path, body: odd if len(body["input"]) > 200 else scoring(0.25)) as url:
        *short, long = scored(Pool("scorer", scorer, 2.0, [url], 10), conversations())
    assert [episode.reward for episode in short] == [1.5, 1.5]
    assert long.failed and "reward model" in long.error


def test_a_pool_that_gives_a_string_is_refused_at_start_up(scorer):
    with serve(lambda path, body: scoring("high")) as url, pytest.raises(UserError, match="as vLLM does.*high"):
        Pool("scorer", scorer, 1.0, [url], 10)


def test_a_broken_pool_is_not_waited_for_at_start_up(scorer, monkeypatch):
    monkeypatch.setattr(remote, "BACKOFF_SECONDS", 0.01)
    with serve(lambda path, body: 502) as url, pytest.raises(UserError, match="after 3 attempts.*HTTP 502"):
        Pool("scorer", scorer, 1.0, [url], 10)


@pytest.mark.slow
@pytest.mark.parametrize("status", [429, 503])
def test_a_pool_with_few_slots_scores_every_episode(scorer, monkeypatch, status):
    monkeypatch.setattr(remote, "BACKOFF_SECONDS", 0.03)
    episode = conversations()[0]
    with serve(with_slots(4, status, lambda path, body: time.sleep(0.05) or scoring(0.5))) as url:
        episodes = scored(Pool("scorer", scorer, 1.0, [url], 10), [copy.deepcopy(episode) for _ in range(128)])
    assert [episode.reward for episode in episodes] == [1.5] * 128


def test_an_interrupt_ends_the_wait_and_the_retries(scorer, monkeypatch):
    monkeypatch.setattr(remote, "BACKOFF_SECONDS", 200)
    answers = iter([scoring(0.5), 503, scoring(0.5)])
    asked = threading.Event()
    with serve(lambda path, body: asked.set() or next(answers)) as url:
        pool = Pool("scorer", scorer, 1.0, [url], 10)
        asked.clear()

        async def interrupted():
            scoring = asyncio.ensure_future(pool.add_scores(conversations()[:1]))
            await asyncio.to_thread(asked.wait)
            scoring.cancel()
            await asyncio.wait([scoring])

        async def other_tasks():
            await asyncio.sleep(0.1)
            return len(asyncio.all_tasks()) - 1

        asyncio.run(interrupted())
        assert asyncio.run_coroutine_threadsafe(other_tasks(), loop_on_thread("requests")).result() == 0
        assert scored(pool, conversations()[:1])[0].reward == 1.5


@pytest.mark.long
def test_a_real_vllm_pool_scores_as_the_colocated_model_does_until_it_goes_down(tiny_model, tmp_path):
    pytest.importorskip("vllm")
    expected = scored(Colocated(RERANKER, fetch(RERANKER), 1.0, torch.float32, torch.device("cpu")), conversations())
    port, log = runs.free_port(), tmp_path / "pool.log"
    url, command = f"http://127.0.0.1:{port}", [runs.ROOT / "scripts" / "reward_pool.sh", RERANKER]
    environment = runs.environment(PORT=str(port), VLLM_LOGGING_LEVEL="INFO", TORCHDYNAMO_DISABLE="1")
    with log.open("w") as file:
        server = subprocess.Popen(
            [*command, "--dtype", "float32", "--enforce-eager"], env=environment, stdout=file, stderr=file
        )
    try:
        while True:
            assert server.poll() is None, log.read_text()[-4000:]
            with suppress(requests.ConnectionError):
                requests.get(f"{url}/health", timeout=10)
                break
            time.sleep(0.5)
        pool = Pool(RERANKER, fetch(RERANKER), 1.0, [url], 60)
        found = [episode.reward for episode in scored(pool, conversations())]
        print(found, [episode.reward for episode in expected])
        assert (
            found == pytest.approx([episode.reward for episode in expected], abs=1e-2) and max(found) > min(found) + 1
        )
        options = ["--reward-model", RERANKER, "--reward-model-url", url, "--steps", 1]
        assert runs.train(tiny_model(), tmp_path / "run", *options, env="Tied")[0]["policy/grad_norm"] > 0
    finally:
        server.terminate()
        server.wait(60)
    assert all(f"{port}/classify: cannot connect" in episode.error for episode in scored(pool, conversations()))
