"""Scoring whole conversations with a sequence-classification model, here or on a pool of vLLM servers."""

import asyncio
import math
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from envs.base import Step
from episode import Episode
from verbatim.messages import with_images_as_text
from verbatim.model_files import load_config, load_tokenizer
from verbatim.templates.renderer import Renderer
from verbatim.user_error import UserError
from verbatim.workers.calls import MAX_REWARD, add_late_reward
from verbatim.workers.remote import send_json, wait_for_answer

BATCH_TOKENS = 16384  # in one forward pass of a colocated model, with padding
REQUESTS_PER_REPLICA = 32  # in flight at once, from each process


class RewardModel:
    """A scorer of whole episodes. Subclasses say where the scores come from."""

    def __init__(self, name: str, folder: Path, weight: float) -> None:
        self.folder = folder
        self.weight = weight
        self.config = load_config(self.folder)
        self.tokenizer = load_tokenizer(self.folder)
        architectures = self.config.architectures or ()
        is_classifier = any(kind.endswith("ForSequenceClassification") for kind in architectures)
        if not is_classifier or self.config.num_labels != 1:
            raise UserError(f"--reward-model {name} must be a sequence-classification model with one output.")
        self.template = Renderer(self.tokenizer) if self.tokenizer.chat_template else None
        if self.template and self.template.tool_format is None:
            self.template.tool_format = "plain"  # The model only reads calls, so any format will do.
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", math.inf)
        self.max_tokens = int(min(positions, self.tokenizer.model_max_length))

    def encode(self, episode: Episode) -> list[int]:
        """The messages under the reward model's own template, or as "role: content" lines if it has none."""
        messages = episode.messages
        tools = episode.tools
        if episode.contexts:
            trained = compress(episode.contexts, [turn.trained for turn in episode.turns])
            messages, tools = episode.conversation(list(trained)[-1])  # The score goes to the last turn.
        messages = with_images_as_text(messages)
        if self.template:
            text = self.template.render(messages, tools, add_generation_prompt=False)
            ids = self.template.codec.encode(text)
        else:
            text = "\n".join(f"{message['role']}: {message['content']}" for message in messages)
            text = text.encode(errors="replace").decode()  # Tokenizers reject a lone surrogate.
            ids = self.tokenizer.encode(text, split_special_tokens=True)
        is_too_long = len(ids) > self.max_tokens
        episode.metrics["reward_model_cut"] = float(is_too_long)
        if is_too_long:
            # Keep the first id, which is BOS or CLS, and the end, which holds the answer.
            return ids[:1] + ids[-(self.max_tokens - 1) :]
        return ids

    async def add_scores(self, episodes: list[Episode]) -> None:
        """Add its score to each usable episode of a group, and fail those that get no finite one."""
        usable = [episode for episode in episodes if episode.usable]
        scores = await self._scores([self.encode(episode) for episode in usable])
        for episode, score in zip(usable, scores, strict=True):
            add_late_reward(episode, self._as_step(score), "reward model")

    def rest(self) -> None:
        """Give up the device's memory, at the end of a rollout."""

    def _as_step(self, score: float | UserError) -> Step | UserError:
        if isinstance(score, UserError):
            return score
        if not abs(self.weight * score) <= MAX_REWARD:  # NaN fails this too.
            return UserError(f"the reward model gave the score {score}")
        return Step(self.weight * score, metrics={"reward_model": score})

    async def _scores(self, rows: list[list[int]]) -> Sequence[float | UserError]:
        raise NotImplementedError


class Colocated(RewardModel):
    """A reward model on the trainer's devices. Each rank keeps a copy, which waits on the host between rollouts."""

    def __init__(self, name: str, folder: Path, weight: float, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(name, folder, weight)
        self.dtype = dtype
        self.device = device
        self.model: Any = None

    def rest(self) -> None:
        if self.model is not None and self.device.type == "cuda":
            self.model.cpu()
            torch.cuda.empty_cache()

    async def _scores(self, rows: list[list[int]]) -> list[float]:
        if self.model is None:
            self.model = AutoModelForSequenceClassification.from_pretrained(self.folder, dtype=self.dtype)
        self.model.to(self.device)
        scores: dict[int, float] = {}
        longest_first = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        while remaining := longest_first[len(scores) :]:
            indices = remaining[: max(1, BATCH_TOKENS // len(rows[remaining[0]]))]
            scores |= zip(indices, self._forward([rows[index] for index in indices]), strict=True)
        return [scores[index] for index in range(len(rows))]

    @torch.no_grad()
    def _forward(self, rows: list[list[int]]) -> list[float]:
        """Scores rows of ids, of which the first is the longest."""
        pad_id = self._pad_id(rows)
        self.model.config.get_text_config().pad_token_id = pad_id
        ids = torch.full((len(rows), len(rows[0])), pad_id)  # [rows, width]
        mask = torch.zeros_like(ids)  # [rows, width]
        for index, row in enumerate(rows):
            ids[index, : len(row)] = torch.tensor(row)
            mask[index, : len(row)] = 1
        logits = self.model(input_ids=ids.to(self.device), attention_mask=mask.to(self.device)).logits  # [rows, 1]
        return logits[:, 0].float().tolist()

    def _pad_id(self, rows: list[list[int]]) -> int:
        """An id that ends no row: transformers scores the last id that is not the pad id, which is often also EOS."""
        last_ids = {row[-1] for row in rows}
        candidates = [self.config.pad_token_id or 0, *range(len(rows) + 1)]
        return next(id for id in candidates if id not in last_ids)


class Pool(RewardModel):
    """A reward model on vLLM servers, which take turns and stand in for each other. They get `Colocated`'s ids."""

    def __init__(self, name: str, folder: Path, weight: float, urls: list[str], timeout_seconds: float) -> None:
        super().__init__(name, folder, weight)
        self.urls = [f"{url.rstrip('/').removesuffix('/v1')}/classify" for url in urls]
        self.timeout_seconds = timeout_seconds
        for url in self.urls:
            try:
                _score_in(wait_for_answer(self._send([url], self.tokenizer.encode("Are you there?"), fail_fast=True)))
            except UserError as error:
                raise UserError(f"reward model pool: {error} Check {url}. scripts/reward_pool.sh starts one.") from None

    async def _scores(self, rows: list[list[int]]) -> list[float | UserError]:
        return await asyncio.gather(*map(self._score, rows))

    async def _score(self, ids: list[int]) -> float | UserError:
        self.urls = self.urls[1:] + self.urls[:1]  # The first is asked, and the rest stand in for it.
        try:
            return _score_in(await asyncio.wrap_future(self._send(self.urls, ids)))
        except UserError as error:
            return UserError(f"reward model pool: {error}")

    def _send(self, urls: list[str], ids: list[int], fail_fast: bool = False) -> Future[Any]:
        body = {"input": ids, "use_activation": False}
        return send_json(urls, body, self.timeout_seconds, REQUESTS_PER_REPLICA, fail_fast=fail_fast)


def _score_in(answer: Any) -> float:
    try:
        return float(answer["data"][0]["probs"][0])
    except (LookupError, TypeError, ValueError, OverflowError):
        raise UserError(f"it did not answer as vLLM does: {answer!r:.200}.") from None
