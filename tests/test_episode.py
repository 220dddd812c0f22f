"""Turns that share their ids against plain lists, and the tree of long paths against plain passes."""

import copy
import json
import pickle
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scripted import Observes, play
from trees import assert_matches_plain_passes, placed

from episode import Episode, Turn
from verbatim.training import prefix_tree, tree_attention
from verbatim.training.prefix_tree import build_paths, deal, pack
from verbatim.training.token_batch import TokenBatch

ids = st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=4)
edits = st.lists(st.tuples(st.integers(0, 20), ids, ids), min_size=1, max_size=5)
TWO_TURNS = [(0, [1, 2, 3], [4, 5]), (5, [6], [7])]


def plain_lists(edits):
    """Each turn keeps some of the ids of the turn before, and adds to them."""
    seen = []
    for kept, added, sampled in edits:
        yield seen[:kept] + added, list(sampled), [-0.1] * len(sampled)
        seen = seen[:kept] + added + sampled


def episode_of(edits):
    episode = Episode(0)
    for lists in plain_lists(edits):
        episode.add_turn(Turn.of(*lists))
    return episode


@given(edits)
def test_turns_give_back_their_lists_through_a_pickle_a_copy_and_a_file(edits):
    episode, expected = episode_of(edits), list(plain_lists(edits))
    written = json.loads(episode.to_json())["turns"]
    assert [(turn["prompt_ids"], turn["sampled_ids"], turn["logprobs"]) for turn in written] == expected
    for read in (pickle.loads(pickle.dumps(episode)), copy.deepcopy(episode), Episode.from_json(episode.to_json())):
        assert [(turn.prompt_ids, turn.sampled_ids, turn.logprobs) for turn in read.turns] == expected
        assert read == episode


@given(st.lists(st.tuples(edits, st.booleans()), min_size=1, max_size=4), st.sampled_from([2, 256]))
def test_the_tree_of_some_episodes_has_a_node_for_each_distinct_prefix(scripts, sorted_at_once):
    batch = TokenBatch([episode_of(edits) for edits, _ in scripts])
    chosen = batch.turns(torch.tensor([is_chosen for _, is_chosen in scripts]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefix_tree, "_SORTED_AT_ONCE", sorted_at_once)
        paths = build_paths(chosen)
    assert sorted(first for path in paths for first, _ in path.turns) == [first for first, _ in chosen]
    contexts = [tuple(turn.prompt_ids + turn.sampled_ids[:-1]) for _, turn in chosen]
    prefixes = {context[: end + 1] for context in contexts for end in range(len(context))}
    assert sum(path.length - path.shared for path in paths) == len(prefixes)
    before = []
    for path in paths:
        own = path.ids_from(0).tolist()
        for _, turn in path.turns:
            assert own[: turn.ids.context_length] == turn.prompt_ids + turn.sampled_ids[:-1]
        assert own[: path.shared] == before[: path.shared]
        before = own


def test_a_turns_ids_cannot_be_changed_through_its_lists():
    episode = episode_of(TWO_TURNS)
    episode.turns[0].prompt_ids[1] += 7
    with pytest.raises(AttributeError):
        episode.turns[0].sampled_ids = [9]
    assert [turn.prompt_ids for turn in episode.turns] == [[1, 2, 3], [1, 2, 3, 4, 5, 6]]


def test_a_played_episode_pickles_in_about_the_size_of_its_last_context():
    episode = play(Observes(*["x" * 200] * 40), max_turns=40, max_context_tokens=20_000)
    assert len(pickle.dumps(episode.turns[-1].prompt_ids)) * 5 > len(pickle.dumps(episode))


def computed_tokens(turns):
    (runs,) = deal(build_paths(placed(turns)[0]), 4096, True, 1)
    return [pack(run, True, torch.device("cpu")).input_ids.numel() for run in runs]


def test_a_prompt_over_the_budget_is_computed_once_for_its_short_replies():
    assert computed_tokens([Turn.of([9] * 6000, [first] * 256) for first in range(8)]) == [6000 + 8 * 255]


def test_a_path_over_the_budget_takes_only_branches_that_add_little():
    assert computed_tokens([Turn.of([9] * 6000, [first] * 3001) for first in range(2)]) == [9000, 9000]


@pytest.mark.parametrize("turn_count", [30, 120])
def test_a_long_episode_that_forks_at_every_turn_is_computed_about_once(turn_count):
    rng = random.Random(0)
    trunk = rng.choices(range(1000), k=32_000)
    reply_length = 7680 // turn_count
    prompts = [trunk[: 32_000 * (number + 1) // turn_count] for number in range(turn_count)]
    turns = [Turn.of(prompt, rng.choices(range(1000), k=reply_length)) for prompt in prompts]
    assert sum(computed_tokens(turns)) <= 1.1 * (32_000 + 7680)


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_keys_gathered_in_parts_give_what_plain_passes_do(tiny_model, ranks, monkeypatch, architecture):
    monkeypatch.setattr(tree_attention, "_MAX_KEYS", 0)
    monkeypatch.setattr(tree_attention, "_MAX_KEYS_PER_NODE", 1)
    assert_matches_plain_passes(tiny_model(architecture), ranks, seed=0)
