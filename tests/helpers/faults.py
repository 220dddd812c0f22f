"""Faults to plant in a run. As a script, it is train_grpo.py with the fault that its first argument names.

Each waits for the first update, so that start-up and a healthy step come before it, unless its name says otherwise.
It is planted only on the last rank, where that is possible.
"""

import os
import random
import sys
from dataclasses import replace

import pytest

import train_grpo
from episode import Turn
from verbatim.sampling import vllm_engine
from verbatim.sampling.engine import Engine
from verbatim.sampling.transformers_engine import TransformersEngine
from verbatim.sampling.vllm_engine import VllmEngine
from verbatim.training.policy import Policy

ONE_TENSOR = "layers.1.self_attn.k_proj.weight"


def is_planted(engine, version):
    return version > 0 and engine.ranks.rank == engine.ranks.count - 1


def on_one_turn(change):
    """After the engine has returned it."""

    def plant(patch):
        step, done = Engine.step, []

        def faulty(engine, requests):
            turns = step(engine, requests)
            if turns and is_planted(engine, engine.version) and not done:
                done.append(change(next(iter(turns.values()))))
            return turns

        patch.setattr(Engine, "step", faulty)

    return plant


def on_every_request(change):
    """Inside the engine, which then runs something else than it was asked to."""

    def plant(patch):
        make_row, advance = TransformersEngine._make_row, VllmEngine._advance

        def changed(engine, request):
            return change(request) if is_planted(engine, engine.version) else request

        def faulty_row(engine, id):
            row = make_row(engine, id)
            return replace(row, request=changed(engine, row.request))

        patch.setattr(TransformersEngine, "_make_row", faulty_row)
        patch.setattr(
            VllmEngine, "_advance", lambda self, new: advance(self, {id: changed(self, r) for id, r in new.items()})
        )

    return plant


def on_sync(change):
    def plant(patch):
        load_weights = Engine.load_weights

        def faulty(engine, weights, version):
            load_weights(engine, change(weights) if is_planted(engine, version) else weights, version)

        patch.setattr(Engine, "load_weights", faulty)

    return plant


def leaving_out(part):
    return on_sync(lambda weights: (item for item in weights if part not in item[0]))


def no_sync(patch):
    load_weights = Engine.load_weights
    patch.setattr(
        Engine, "load_weights", lambda self, w, version: is_planted(self, version) or load_weights(self, w, version)
    )


def old_values(patch):
    """The sync runs in full, with the weights of step 0."""
    load_weights, first = Engine.load_weights, []

    def faulty(engine, weights, version):
        weights = [(name, tensor.clone()) for name, tensor in weights]
        if version == 0:
            first[:] = weights
        load_weights(engine, first if is_planted(engine, version) else weights, version)

    patch.setattr(Engine, "load_weights", faulty)


def never_sent_from_the_start(patch):
    full_weights = Policy.full_weights
    patch.setattr(Policy, "full_weights", lambda *a: (item for item in full_weights(*a) if ONE_TENSOR not in item[0]))


def trainer_temperature(patch):
    step = Policy.step

    def faulty(policy, *arguments):
        policy.root.temperature = 0.9
        return step(policy, *arguments)

    patch.setattr(Policy, "step", faulty)


def kept_cache(patch):
    from vllm import LLM

    reset, resets = LLM.reset_prefix_cache, []
    patch.setattr(Policy, "step", lambda *a, step=Policy.step: resets.append(None) or step(*a))
    patch.setattr(VllmEngine, "finish", lambda self: self.ranks.from_leader(None))
    patch.setattr(LLM, "reset_prefix_cache", lambda self: bool(resets) or reset(self))


def not_repacked_from_the_start(kind):
    """On a CPU, vLLM's own reload leaves a tied head stale, and experts in a layout that its kernel misreads."""

    def plant(patch):
        repack = vllm_engine._repack

        class Without:
            def __init__(self, model):
                self.modules = lambda: [module for name, module in model.named_modules() if kind not in name]

        patch.setattr(vllm_engine, "_repack", lambda model: repack(Without(model)))

    return plant


def experts_unused_from_the_start(patch):
    """The new experts arrive, and vLLM goes on with the first that it got."""
    reload, first = vllm_engine.reload_weights, {}

    def kept(name, tensor):
        return first.setdefault(name, tensor.clone()) if ".experts." in name else tensor

    patch.setattr(
        vllm_engine, "reload_weights", lambda llm, new, gpu: reload(llm, ((n, kept(n, t)) for n, t in new), gpu)
    )


def random_ids(turn):
    turn.ids = Turn.of(turn.prompt_ids, random.Random(0).choices(range(300), k=turn.sampled_count)).ids


def other_prompt(turn):
    prompt = turn.prompt_ids
    prompt[3] += 1
    turn.ids = Turn.of(prompt, turn.sampled_ids).ids


def old_version(turn):
    turn.weight_version = 0


TURN = r"turn \d of episode \d+ \(of group \d+\)"
# Each fault, with what its error must say.
FAULTS = {
    "random_ids": (on_one_turn(random_ids), rf"wrong context in {TURN}: its sampled ids are not"),
    "other_prompt": (on_one_turn(other_prompt), rf"wrong context in {TURN}: its prompt is not"),
    "old_version": (on_one_turn(old_version), rf"stale weights in {TURN}"),
    "lost_newline": (
        on_every_request(lambda request: replace(request, prompt_ids=request.prompt_ids[:-1])),
        rf"wrong context in {TURN}: its prompt has \d+ ids",
    ),
    "added_bos": (
        on_every_request(lambda request: replace(request, prompt_ids=[1, *request.prompt_ids])),
        rf"wrong context in {TURN}: its prompt has \d+ ids",
    ),
    "engine_temperature": (
        on_every_request(lambda request: replace(request, temperature=0.9)),
        "trainer's temperature is 1, but the engine sampled at 0.9",
    ),
    "trainer_temperature": (trainer_temperature, "trainer's temperature is 0.9, but the engine sampled at 1"),
    "no_sync": (no_sync, "sync after step 1 failed.*took no new weights"),
    "old_values": (old_values, "sync after step 1 failed.*other values"),
    "one_tensor": (leaving_out(ONE_TENSOR), f"sync after step 1 failed.*left out.*{ONE_TENSOR}"),
    "tied_head": (leaving_out("embed_tokens"), "sync after step 1 failed.*left out.*embed_tokens"),
    "experts": (leaving_out(".experts."), "sync after step 1 failed.*left out.*experts"),
    "never_sent_from_the_start": (never_sent_from_the_start, "sync after step 0 failed.*(left out|incomplete)"),
    "kept_cache": (kept_cache, r"sync after step 1 failed.*kept \d+ blocks of its prefix cache"),
    "head_not_repacked_from_the_start": (not_repacked_from_the_start("lm_head"), "new weights for the output head did"),
    "experts_not_repacked_from_the_start": (not_repacked_from_the_start("experts"), "differ from the sampler's"),
    "experts_unused_from_the_start": (experts_unused_from_the_start, "new weights for the experts did not change"),
}
ONLY_ON_VLLM = [name for name in FAULTS if name == "kept_cache" or "not_repacked" in name or "unused" in name]


def in_turn(names, out):
    """Plant each fault in a run of its own, in one process. Each run's error is printed."""
    place = sys.argv.index("--out") + 1
    for name in names:
        sys.argv[place] = os.path.join(out, name)
        with pytest.MonkeyPatch.context() as patch:
            FAULTS[name][0](patch)
            try:
                train_grpo.main()
            except train_grpo.UserError as error:
                print(f"\n{name} on rank {os.environ['RANK']}: {error}\n", end="", flush=True)


if __name__ == "__main__":
    in_turn(sys.argv.pop(1).split(","), sys.argv[sys.argv.index("--out") + 1])
