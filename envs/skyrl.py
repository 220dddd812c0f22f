"""Any env registered with skyrl-gym, on SkyRL's own rows."""

from typing import Any

import skyrl_gym
from omegaconf import OmegaConf
from skyrl_gym.envs.registration import registry

from envs.base import Env, Message, Reply, Row, Step
from verbatim.data.rows import find, prompt_of


class SkyrlGym(Env):
    """The SkyRL env that a row's "env_class" names. `env_config` is its section of SkyRL's configuration."""

    def __init__(self, env_config: dict[str, Any] | None = None, max_turns: int | None = None) -> None:
        self.config = OmegaConf.create(env_config or {})
        self.extras = {} if max_turns is None else {"max_turns": max_turns}
        self.env: Any = None

    @classmethod
    def check(cls, task: Row) -> None:
        prompt_of(task)
        name = find(task, ("env_class",))
        if name not in registry:
            raise ValueError(f'"env_class" is {name!r}; skyrl-gym has: {", ".join(registry)}')

    def reset(self, task: Row) -> list[Message]:
        extras = {"extra_info": {}, **task, **self.extras}
        name = find(task, ("env_class",))
        self.env = skyrl_gym.make(name, env_config=self.config, extras=extras)
        messages, _metadata = self.env.init(prompt_of(task))
        return messages

    def step(self, reply: Reply) -> Step:
        # Its "postprocessed_action" is ignored: what was sampled is what is trained.
        result = self.env.step(reply.text)
        return Step(
            reward=result["reward"],
            done=result["done"],
            observation=result["observations"],
            metrics=self.env.get_metrics(),
        )

    def close(self) -> None:
        if self.env is not None:
            self.env.close()
