"""Scoring whole conversations with a sequence-classification model, here or on a pool of vLLM servers."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from itertools import compress
from typing import Any

import torch

from envs.base import Step
from episode import Episode
from verbatim.messages import with_images_as_text
from verbatim.model_files import fetch, load_config, load_tokenizer
from verbatim.templates.renderer import Renderer
from verbatim.user_error import UserError
from verbatim.workers.remote import request_json
from verbatim.workers.results import MAX_REWARD, add_late_reward

BATCH_TOKENS = 16384  # in one forward pass of a colocated model, with padding
REQUESTS_PER_REPLICA = 32  # in flight at once, from each process
_POLL_SECONDS = 0.1  # how often a wait for the pool looks whether it was interrupted


class RewardModel:
    """A scorer of whole episodes: `submit` each as it ends, then `finish`. Subclasses say where scores come from."""

    def __init__(self, name: str, weight: float, needs_weights: bool, commit: str | None = None) -> None:
        self.folder = fetch(name, needs_weights, commit).absolute()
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
        self.pending: list[tuple[Episode, Any]] = []  # each episode, with what `_start` returned for it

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

    def submit(self, episode: Episode) -> None:
        if episode.usable:
            started = self._start(self.encode(episode))
            self.pending.append((episode, started))

    def finish(self, interrupted: Callable[[], object] = lambda: False) -> None:
        """Add the scores, and fail each episode with no finite one. `interrupted()` ends the wait for a pool."""
        episodes = [episode for episode, _ in self.pending]
        started = [started for _, started in self.pending]
        self.pending = []
        if self._wait(started, interrupted):
            scores = self._scores(started)
        else:
            scores = [UserError("the wait for the reward model was interrupted")] * len(started)
        for episode, score in zip(episodes, scores, strict=True):
            add_late_reward(episode, self._as_step(score), "reward model")

    def _as_step(self, score: float | UserError) -> Step | UserError:
        if isinstance(score, UserError):
            return score
        if not abs(self.weight * score) <= MAX_REWARD:  # NaN fails this too.
            return UserError(f"the reward model gave the score {score}")
        return Step(self.weight * score, metrics={"reward_model": score})

    def _start(self, ids: list[int]) -> Any:
        """Begins to score one episode. `_scores` is later given what this returns."""
        return ids

    def _wait(self, started: list[Any], interrupted: Callable[[], object]) -> bool:
        """Waits for what `_start` began, and says whether `_scores` may now be called."""
        return True

    def _scores(self, started: list[Any]) -> Sequence[float | UserError]:
        raise NotImplementedError


class Colocated(RewardModel):
    """A reward model on the trainer's devices. Each rank keeps a copy on the host, and moves it only to score."""

    def __init__(
        self, name: str, weight: float, dtype: torch.dtype, device: torch.device, commit: str | None = None
    ) -> None:
        super().__init__(name, weight, needs_weights=True, commit=commit)
        self.dtype = dtype
        self.device = device
        self.model: Any = None

    @torch.no_grad()
    def _scores(self, started: list[list[int]]) -> list[float]:
        from transformers import AutoModelForSequenceClassification

        if self.model is None:
            self.model = AutoModelForSequenceClassification.from_pretrained(self.folder, dtype=self.dtype)
        self.model.to(self.device)
        scores = [0.0] * len(started)
        longest_first = sorted(range(len(started)), key=lambda index: -len(started[index]))
        while longest_first:
            width = len(started[longest_first[0]])
            batch_size = max(1, BATCH_TOKENS // width)
            indices = longest_first[:batch_size]
            longest_first = longest_first[batch_size:]
            batch_scores = self._forward([started[index] for index in indices])
            for index, score in zip(indices, batch_scores, strict=True):
                scores[index] = score
        self.model.cpu()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        return scores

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

    def __init__(
        self, name: str, weight: float, urls: list[str], timeout_seconds: float, commit: str | None = None
    ) -> None:
        super().__init__(name, weight, needs_weights=False, commit=commit)
        self.urls = [f"{url.rstrip('/').removesuffix('/v1')}/classify" for url in urls]
        self.timeout_seconds = timeout_seconds
        self.threads = ThreadPoolExecutor(REQUESTS_PER_REPLICA * len(urls))
        self.cancelled = threading.Event()  # Each `finish` sets this, to end its requests, and makes a new one.
        for url in self.urls:
            score = self._request([url], self.tokenizer.encode("Are you there?"), self.cancelled, fail_fast=True)
            if isinstance(score, UserError):
                raise UserError(f"{score}. Check the URL {url}.")

    def _request(
        self, urls: list[str], ids: list[int], cancelled: threading.Event, fail_fast: bool = False
    ) -> float | UserError:
        body = {"input": ids, "use_activation": False}
        try:
            answer = request_json(urls, body, self.timeout_seconds, fail_fast=fail_fast, cancelled=cancelled.is_set)
        except UserError as error:
            raise UserError(f"reward model pool: {error} scripts/reward_pool.sh starts one.") from None
        try:
            return float(answer["data"][0]["probs"][0])
        except (LookupError, TypeError, ValueError, OverflowError):
            return UserError(f"the reward model pool did not answer as vLLM does: {answer!r:.200}")

    def _start(self, ids: list[int]) -> Future[float | UserError]:
        self.urls = self.urls[1:] + self.urls[:1]  # The first is asked, and the rest stand in for it.
        return self.threads.submit(self._request, self.urls, ids, self.cancelled)

    def _wait(self, started: list[Future[float | UserError]], interrupted: Callable[[], object]) -> bool:
        unfinished = set(started)
        try:
            while unfinished:
                if interrupted():
                    return False
                finished, unfinished = wait(unfinished, _POLL_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()  # The first request that gives up raises here, and so ends the others.
            return True
        finally:
            for future in unfinished:
                future.cancel()
            self.cancelled.set()
            self.cancelled = threading.Event()

    def _scores(self, started: list[Future[float | UserError]]) -> list[float | UserError]:
        return [future.result() for future in started]
