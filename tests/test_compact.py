"""Compact turns against plain lists, and the tree of long paths against plain passes."""

import copy
import json
import pickle
import random
from dataclasses import asdict, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scripted import Observes, play
from test_prefix_tree import assert_matches_plain_passes, placed

from episode import Episode, Turn
from verbatim.compact import compact
from verbatim.training import prefix_tree, tree_attention
from verbatim.training.prefix_tree import build_paths, deal, pack
from verbatim.training.token_batch import TokenBatch

ids = st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=4)
edits = st.lists(st.tuples(st.integers(0, 20), ids, ids), min_size=1, max_size=5)
TWO_TURNS = [(0, [1, 2, 3], [4, 5]), (5, [6], [7])]


def plain_episode(edits):
    """Each turn keeps some of the ids of the turn before, and adds to them."""
    episode = Episode(0)
    seen = []
    for kept, added, sampled in edits:
        episode.turns.append(Turn(seen[:kept] + added, list(sampled), [-0.1] * len(sampled)))
        seen = seen[:kept] + added + sampled
    return episode


def compact_episode(edits):
    episode = plain_episode(edits)
    compact(episode.turns)
    return episode


@given(edits)
def test_a_compact_episode_reads_as_a_plain_one(edits):
    plain = plain_episode(edits)
    record = {"group": 0, "reward": 0.0, "role_rewards": {"": 0.0}, **asdict(plain)}
    assert compact_episode(edits).to_json() == json.dumps(record)
    assert asdict(compact_episode(edits)) == asdict(plain)
    assert pickle.loads(pickle.dumps(compact_episode(edits))) == plain
    assert copy.deepcopy(compact_episode(edits)) == plain
    for read in (vars, asdict, replace, copy.copy, lambda turn: pickle.loads(pickle.dumps(turn))):
        assert read(compact_episode(edits).turns[-1]) == read(plain.turns[-1])


@given(st.lists(st.tuples(edits, st.booleans()), min_size=1, max_size=4))
def test_the_tree_of_some_episodes_is_their_sorted_contexts(scripts):
    batch = TokenBatch([compact_episode(edits) for edits, _ in scripts])
    paths = build_paths(batch.turns(torch.tensor([is_chosen for _, is_chosen in scripts])))
    turns = [turn for edits, is_chosen in scripts if is_chosen for turn in plain_episode(edits).turns]
    turns.sort(key=lambda turn: turn.prompt_ids + turn.sampled_ids[:-1])
    assert [turn for path in paths for _, turn in path.turns] == turns
    before = []
    for path in paths:
        _, last = path.turns[-1]
        own = path.ids.tolist()
        assert own == last.prompt_ids + last.sampled_ids[:-1]
        assert own[: path.shared] == before[: path.shared]
        assert not before or own[path.shared] > before[path.shared]
        before = own


def test_a_change_in_place_reaches_the_tree_the_pickle_and_the_file_and_no_other_turn():
    episode = compact_episode(TWO_TURNS)
    batch = TokenBatch([episode])
    assert len(build_paths(batch.turns(batch.everything))) == 1
    episode.turns[0].prompt_ids[1] += 7
    paths = build_paths(batch.turns(batch.everything))
    assert [path.ids.tolist() for path in paths] == [[1, 2, 3, 4, 5, 6], [1, 9, 3, 4]]
    for read in (pickle.loads(pickle.dumps(episode)), Episode.from_json(episode.to_json())):
        assert [turn.prompt_ids for turn in read.turns] == [[1, 9, 3], [1, 2, 3, 4, 5, 6]]


def test_a_list_that_a_program_holds_stays_the_turns_own():
    episode = plain_episode(TWO_TURNS)
    held = episode.turns[0].prompt_ids
    compact(episode.turns)
    held.append(8)
    assert episode.turns[0].prompt_ids == [1, 2, 3, 8]


def test_a_played_episode_pickles_in_about_the_size_of_its_last_context():
    episode = play(Observes(*["x" * 200] * 40), max_turns=40, max_context_tokens=20_000)
    assert len(pickle.dumps(episode.turns[-1].prompt_ids)) * 5 > len(pickle.dumps(episode))


def test_a_step_is_sorted_once(monkeypatch):
    sorts = []
    sort_turns = prefix_tree.sort_turns
    monkeypatch.setattr(prefix_tree, "sort_turns", lambda ids: sorts.append(ids) or sort_turns(ids))
    batch = TokenBatch([compact_episode(TWO_TURNS), plain_episode(TWO_TURNS)])
    for chosen in ([True, True], [True, False], [False, True]):
        build_paths(batch.turns(torch.tensor(chosen)))
    assert len(sorts) == 1


def computed_tokens(turns):
    (runs,) = deal(build_paths(placed(turns)[0]), 4096, True, 1)
    return [pack(run, True, torch.device("cpu")).input_ids.numel() for run in runs]


def test_a_prompt_over_the_budget_is_computed_once_for_its_short_replies():
    assert computed_tokens([Turn([9] * 6000, [first] * 256) for first in range(8)]) == [6000 + 8 * 255]


def test_a_path_over_the_budget_takes_only_branches_that_add_little():
    assert computed_tokens([Turn([9] * 6000, [first] * 3001) for first in range(2)]) == [9000, 9000]


@pytest.mark.parametrize("turn_count", [30, 120])
def test_a_long_episode_that_forks_at_every_turn_is_computed_about_once(turn_count):
    rng = random.Random(0)
    trunk = rng.choices(range(1000), k=32_000)
    reply_length = 7680 // turn_count
    prompts = [trunk[: 32_000 * (number + 1) // turn_count] for number in range(turn_count)]
    turns = [Turn(prompt, rng.choices(range(1000), k=reply_length)) for prompt in prompts]
    assert sum(computed_tokens(turns)) <= 1.1 * (32_000 + 7680)


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_keys_gathered_in_parts_give_what_plain_passes_do(tiny_model, ranks, monkeypatch, architecture):
    monkeypatch.setattr(tree_attention, "_MAX_KEYS", 0)
    monkeypatch.setattr(tree_attention, "_MAX_KEYS_PER_NODE", 1)
    assert_matches_plain_passes(tiny_model(architecture), ranks, seed=0)
