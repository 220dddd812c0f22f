"""On-policy distillation: the student samples, and a frozen teacher scores each of its tokens on the same tree."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from episode import Episode
from verbatim.console import say
from verbatim.model_files import can_take_images, end_token_ids, load_config, load_tokenizer, longest_context
from verbatim.ranks import Ranks
from verbatim.training.check import TurnFault
from verbatim.training.policy import Policy
from verbatim.training.prefix_tree import MicroBatch
from verbatim.training.sharding import ModelConfig
from verbatim.user_error import UserError


def check_teacher(
    name: str, folder: Path, student_tokenizer: Any, max_context_tokens: int, has_images: bool = False
) -> None:
    """The teacher reads the student's ids as they are, so each must mean the same to both."""
    teachers_ids = load_tokenizer(folder).get_vocab()
    differing = {id: token for token, id in student_tokenizer.get_vocab().items() if teachers_ids.get(token) != id}
    if differing:
        first = min(differing)
        raise UserError(
            f"the tokenizer of --teacher {name} disagrees with that of --model on {len(differing):,} ids. The first is "
            f"{first}, which is {differing[first]!r} only to the student. Choose a teacher with the same tokenizer."
        )
    if has_images and not can_take_images(load_config(folder)):
        raise UserError(f"the tasks have images, and --teacher {name} takes only text. Choose one that takes images.")
    check_teachers_context(name, folder, max_context_tokens)


def check_teachers_context(name: str, folder: Path, max_context_tokens: int) -> None:
    positions = longest_context(load_config(folder))
    if positions and positions < max_context_tokens:
        raise UserError(f"--teacher {name} has only {positions} positions. Pass --max-context-tokens {positions}.")


class Teacher(Policy):
    """It has the student's temperature, so that a student which equals it has nothing to learn."""

    def __init__(self, config: ModelConfig, ranks: Ranks, temperature: float) -> None:
        super().__init__(config, ranks, temperature, frozen=True)
        # It gives an episode as the teacher sees it, or None for one that gets no hint. A run with hints sets it.
        self.with_hint: Callable[[Episode], Episode | None] | None = None
        self._last_id = self.model.config.get_text_config().vocab_size - 1

    def accept_endings_of(self, student_folder: Path, template: Any) -> None:
        """If it ends a reply on another token than the student, let the two count as one.

        Otherwise it would mark down each of the student's endings, and so teach it never to stop.
        """
        folder = self.config.folder
        own = [*end_token_ids(folder), load_tokenizer(folder).eos_token_id]
        students = [*end_token_ids(student_folder), template.tokenizer.eos_token_id]
        if own == students:
            return
        self.root.ending_ids = sorted(
            {id for id in [*own, *template.stop_ids] if id is not None and id <= self._last_id}
        )
        tokens = " or ".join(template.codec.decode([id]) for id in self.root.ending_ids)
        say(f"note: the teacher and the student may end on different tokens, so it scores {tokens} as one ending.")

    def view_of(self, episodes: list[Episode]) -> tuple[list[Episode], dict[str, float]]:
        """The episodes with the hints in their prompts, and how many got one."""
        if self.with_hint is None:
            return episodes, {}
        hinted = [self.with_hint(episode) for episode in episodes]
        unhinted_count = sum(one is None for one in hinted)
        view = [one or episode for one, episode in zip(hinted, episodes, strict=True)]
        return view, {"episode/hinted": len(episodes) - unhinted_count, "episode/unhinted": unhinted_count}

    def kl_from(self, student: Policy, episodes: list[Episode]) -> float:
        """An estimate of KL(student, teacher) for each token, from episodes that the student sampled."""
        own_view, _ = self.view_of(episodes)
        return float((student.logprobs(episodes) - self.logprobs(own_view)).mean())

    def _checked(self, run: list[Any]) -> tuple[MicroBatch, list[TurnFault]]:
        """Models pad their vocabularies to different sizes, as Qwen2.5's do. Its last id stands in for any more."""
        batch, faults = super()._checked(run)
        batch.input_ids.clamp_(max=self._last_id)
        batch.targets.clamp_(max=self._last_id)
        return batch, faults
