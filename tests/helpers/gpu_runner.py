"""train_grpo.py with what vLLM uses on a GPU, but on a CPU: its V2 runner, here in Triton's interpreter, and steps
that are scheduled ahead. It ends by printing what vLLM's scheduler did. Triton must be on the path.
"""

import json
import os
import sys
from collections import Counter
from types import SimpleNamespace

import train_grpo
from verbatim.model_files import quiet_libraries

seen = Counter()


def use_v2_runner():
    os.environ.update(TRITON_INTERPRET="1", VLLM_USE_V2_MODEL_RUNNER="1")
    from triton.backends import backends

    # vLLM's CPU build turns Triton off unless it has a backend for CPUs. The interpreter needs none.
    backends["cpu"] = SimpleNamespace(driver=None)
    from vllm.triton_utils import HAS_TRITON

    del backends["cpu"]
    assert HAS_TRITON


def schedule_ahead():
    """vLLM's platform for CPUs turns that off, whatever was asked."""
    from vllm.platforms.cpu import CpuPlatform

    check = CpuPlatform.check_and_update_config

    def check_and_turn_on(config):
        check(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(check_and_turn_on)


def watch_scheduler():
    from vllm.v1.core.sched.scheduler import Scheduler

    schedule = Scheduler.schedule

    def schedule_and_count(scheduler, *arguments, **keywords):
        output = schedule(scheduler, *arguments, **keywords)
        requests = [scheduler.requests[id] for id in output.num_scheduled_tokens]
        seen["v2"] += scheduler.vllm_config.use_v2_model_runner
        seen["scheduled ahead"] += any(request.num_output_placeholders > 1 for request in requests)
        seen["chunked"] += any(request.num_computed_tokens < request.num_prompt_tokens for request in requests)
        seen["preempted"] += any(request.num_preemptions and request.num_output_tokens for request in requests)
        seen["with an adapter"] += any(request.lora_request for request in requests)
        return output

    Scheduler.schedule = schedule_and_count


def pause_in_mid_reply():
    """A step that leaves requests in the engine ends only once one of them has begun its reply."""
    from verbatim.sampling.sampler import Sampler

    advance = Sampler._advance

    def advance_to_a_reply(sampler):
        advance(sampler)
        while sampler.engine.running and not sampler.engine.unfinished_turns():
            advance(sampler)

    Sampler._advance = advance_to_a_reply


if __name__ == "__main__":
    quiet_libraries()
    use_v2_runner()
    schedule_ahead()
    watch_scheduler()
    pause_in_mid_reply()
    status = train_grpo.main()
    print("vLLM's steps:", json.dumps(seen))
    sys.exit(status)
