"""A second trainer, which replays the episodes that a run logged. It shares no training code with the first.

It runs one turn at a time through transformers, works out advantages in Python lists, and steps torch's AdamW.
"""

import copy
import math
import random
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean, mean, stdev

import torch
from transformers import AutoModelForCausalLM


@dataclass
class Settings:
    """Named after the flags of train_grpo.py, with the defaults that its --help states."""

    steps: int
    max_turns: int
    max_turn_tokens: int
    lr: float
    seed: int = 0
    temperature: float = 1.0
    epochs: int = 1
    mini_batch_prompts: int | None = None
    advantage: str = "grpo"
    gamma: float = 1.0
    gae_lambda: float = 1.0
    loss_average: str = "token"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float = 0.0
    correction: str = "truncate"
    correction_cap: float = 2.0
    kl_coef: float = 0.0
    kl_estimator: str = "k3"
    kl_in: str = "loss"
    entropy_coef: float = 0.0
    length_penalty_fraction: float = 0.0
    overlong_filter: bool = False
    critic_lr: float = 1e-5
    value_clip: float = 0.2
    lr_warmup_steps: int = 0
    lr_schedule: str = "constant"
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    lora_rank: int = 0
    lora_alpha: float = 32.0
    length_penalty_sign: int = -1  # This is no flag. It lets a test show that the sign matters.


@dataclass
class Sample:
    """An episode, and what is worked out for it before the weights move."""

    group: int
    turns: list
    rewards: list = field(default_factory=list)  # [tokens], the env's and the length penalty
    kl_penalties: list = field(default_factory=list)  # [tokens]
    advantages: list = field(default_factory=list)  # [tokens]
    returns: list = field(default_factory=list)  # [tokens], which the critic learns to predict
    old_logprobs: torch.Tensor | None = None  # [tokens]
    reference_logprobs: torch.Tensor | None = None  # [tokens]
    old_values: torch.Tensor | None = None  # [tokens]


class PlainTrainer:
    def __init__(self, folder, settings):
        self.settings = settings
        self.policy = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.reference = copy.deepcopy(self.policy)
        if settings.advantage == "gae":
            self.backbone = copy.deepcopy(self.policy.base_model)
            self.value_head = torch.nn.Linear(self.policy.config.hidden_size, 1)
            torch.nn.init.zeros_(self.value_head.weight)
            torch.nn.init.zeros_(self.value_head.bias)
            self.critic_optimizer = self.adamw(torch.nn.ModuleList([self.backbone, self.value_head]))
        if settings.lora_rank:
            self.policy = with_adapters(self.policy, settings)
        self.policy_optimizer = self.adamw(self.policy)

    def adamw(self, model):
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return torch.optim.AdamW(trained, weight_decay=self.settings.weight_decay)

    def final_weights(self):
        return (self.policy.merge_and_unload() if self.settings.lora_rank else self.policy).state_dict()

    def learn(self, step, episodes):
        """One step of the run. Returns the metrics that it should have logged."""
        settings = self.settings
        samples = [self.prepare(episode) for episode in episodes]
        ESTIMATORS[settings.advantage](samples, settings)
        factor = rate_factor(step, settings)
        series = defaultdict(list)
        for mini_batch in mini_batches(samples, step, settings):
            loss = average([self.policy_losses(sample) for sample in mini_batch], settings)
            self.descend("policy", loss, self.policy_optimizer, settings.lr * factor, series)
            if settings.advantage == "gae":
                loss = average([self.critic_losses(sample) for sample in mini_batch], settings)
                self.descend("critic", loss, self.critic_optimizer, settings.critic_lr * factor, series)
        return {name: fmean(values) for name, values in series.items()}

    def descend(self, name, loss, optimizer, rate, series):
        optimizer.zero_grad()
        loss.backward()
        (group,) = optimizer.param_groups
        norm = torch.nn.utils.clip_grad_norm_(group["params"], self.settings.max_grad_norm or math.inf)
        group["lr"] = rate
        optimizer.step()
        series[f"{name}/loss"].append(loss.item())
        series[f"{name}/grad_norm"].append(norm.item())
        series[f"{name}/lr"].append(rate)

    @torch.no_grad()
    def prepare(self, episode):
        settings = self.settings
        sample = Sample(episode.group, episode.turns)
        for turn in episode.turns:
            length = len(turn.sampled_ids)
            sample.rewards += [0.0] * (length - 1) + [turn.reward + length_penalty(length, settings)]
        sample.old_logprobs, _ = self.logprobs_and_entropy(self.policy, sample)
        sample.kl_penalties = [0.0] * len(sample.rewards)
        if settings.kl_coef:
            sample.reference_logprobs, _ = self.logprobs_and_entropy(self.reference, sample)
        if settings.kl_coef and settings.kl_in == "reward":
            sample.kl_penalties = (-settings.kl_coef * self.kl(sample.old_logprobs, sample)).tolist()
        if settings.advantage == "gae":
            sample.old_values = self.values(sample)
        return sample

    def logprobs_and_entropy(self, model, sample):
        logits = torch.cat([before_sampled_ids(model(ids_of(turn)).logits, turn) for turn in sample.turns])
        distribution = torch.distributions.Categorical(logits=logits / self.settings.temperature)
        sampled_ids = torch.tensor([token for turn in sample.turns for token in turn.sampled_ids])
        return distribution.log_prob(sampled_ids), distribution.entropy()

    def values(self, sample):
        hidden = [before_sampled_ids(self.backbone(ids_of(turn)).last_hidden_state, turn) for turn in sample.turns]
        return self.value_head(torch.cat(hidden))[:, 0]

    def kl(self, logprobs, sample):
        log_ratio = logprobs - sample.reference_logprobs
        estimates = {"k1": log_ratio, "k2": log_ratio**2 / 2, "k3": torch.expm1(-log_ratio) + log_ratio}
        return estimates[self.settings.kl_estimator]

    def policy_losses(self, sample):
        settings = self.settings
        logprobs, entropy = self.logprobs_and_entropy(self.policy, sample)
        advantages = torch.tensor(sample.advantages)
        ratio = (logprobs - sample.old_logprobs).exp()
        if_good = ratio.clamp(max=1 + settings.clip_high)
        if_bad = ratio.clamp(min=1 - settings.clip_low, max=settings.dual_clip or None)
        losses = -advantages * torch.where(advantages > 0, if_good, if_bad) * correction(sample, settings)
        if settings.kl_coef and settings.kl_in == "loss":
            losses = losses + settings.kl_coef * self.kl(logprobs, sample)
        return losses - settings.entropy_coef * entropy

    def critic_losses(self, sample):
        values = self.values(sample)
        returns = torch.tensor(sample.returns)
        reach = self.settings.value_clip
        clipped = values.clamp(sample.old_values - reach, sample.old_values + reach)
        return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2


def ids_of(turn):
    return torch.tensor([turn.prompt_ids + turn.sampled_ids])


def before_sampled_ids(outputs, turn):
    return outputs[0, len(turn.prompt_ids) - 1 : -1]


def with_adapters(model, settings):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules="all-linear")
    model = get_peft_model(model, config)
    generator = torch.Generator().manual_seed(settings.seed)  # The adapters must start where the run's did.
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            torch.nn.init.kaiming_uniform_(weight, a=math.sqrt(5), generator=generator)
    return model


def mini_batches(samples, step, settings):
    shuffler = random.Random(f"{settings.seed}/{step}")  # The groups must come in the run's order.
    groups = by_group(samples)
    size = settings.mini_batch_prompts or len(groups)
    for _ in range(settings.epochs):
        order = shuffler.sample(groups, len(groups))
        for start in range(0, len(order), size):
            mini_batch = [sample for group in order[start : start + size] for sample in group]
            if settings.overlong_filter:
                mini_batch = [sample for sample in mini_batch if not is_overlong(sample)]
            if mini_batch:
                yield mini_batch


def is_overlong(sample):
    return any(turn.finish_reason == "length" for turn in sample.turns)


def by_group(samples):
    numbers = sorted({sample.group for sample in samples})
    return [[sample for sample in samples if sample.group == number] for number in numbers]


def rate_factor(step, settings):
    if step <= settings.lr_warmup_steps:
        return step / settings.lr_warmup_steps
    later_steps = range(settings.lr_warmup_steps + 1, settings.steps + 1)
    progress = later_steps.index(step) / len(later_steps)
    factors = {"constant": 1, "linear": 1 - progress, "cosine": math.cos(progress * math.pi / 2) ** 2}
    return factors[settings.lr_schedule]


def length_penalty(length, settings):
    ramp = settings.length_penalty_fraction * settings.max_turn_tokens
    excess = length - (settings.max_turn_tokens - ramp)
    return settings.length_penalty_sign * excess / ramp if excess > 0 else 0.0


def correction(sample, settings):
    sampler_logprobs = torch.tensor([logprob for turn in sample.turns for logprob in turn.logprobs])
    ratio = (sample.old_logprobs - sampler_logprobs).exp()
    cap = settings.correction_cap
    if settings.correction == "truncate":
        return ratio.clamp(max=cap)
    if settings.correction == "mask":
        return torch.where(ratio.log().abs() > math.log(cap), 0.0, ratio)
    return 1.0


def average(losses, settings):
    """`losses` holds a tensor of token losses for each episode."""
    if settings.loss_average == "token":
        return torch.cat(losses).mean()
    if settings.loss_average == "episode":
        return torch.stack([episode.mean() for episode in losses]).mean()
    return torch.cat(losses).sum() / (len(losses) * settings.max_turns * settings.max_turn_tokens)


def centred(values):
    middle = mean(values)  # It is exact, so that tied values give zeros.
    return [value - middle for value in values]


def standardised(values):
    spread = stdev(values) + 1e-6
    return [value / spread for value in centred(values)]


def added(first, second):
    return [a + b for a, b in zip(first, second, strict=True)]


def to_go(values, discount):
    return [
        sum(value * discount**distance for distance, value in enumerate(values[start:])) for start in range(len(values))
    ]


def turn_sums(token_values, sample):
    remaining = iter(token_values)
    return [sum(next(remaining) for _ in turn.sampled_ids) for turn in sample.turns]


def deal_out(advantages, samples):
    remaining = iter(advantages)
    for sample in samples:
        sample.advantages = [next(remaining) for _ in sample.rewards]


def grpo(samples, settings):
    for group in by_group(samples):
        task = standardised([sum(sample.rewards) for sample in group])
        kl = centred([sum(sample.kl_penalties) for sample in group])
        for sample, advantage in zip(group, added(task, kl), strict=True):
            sample.advantages = [advantage] * len(sample.rewards)


def rloo(samples, settings):
    for group in by_group(samples):
        totals = [sum(sample.rewards) + sum(sample.kl_penalties) for sample in group]
        for index, sample in enumerate(group):
            baseline = mean(totals[:index] + totals[index + 1 :])
            sample.advantages = [totals[index] - baseline] * len(sample.rewards)


def turn_grpo(samples, settings):
    for group in by_group(samples):
        task = []
        kl = []
        for sample in group:
            task += to_go(turn_sums(sample.rewards, sample), settings.gamma)
            kl += to_go(turn_sums(sample.kl_penalties, sample), settings.gamma)
        turns = [turn for sample in group for turn in sample.turns]
        pairs = zip(turns, added(standardised(task), centred(kl)), strict=True)
        deal_out([advantage for turn, advantage in pairs for _ in turn.sampled_ids], group)


def reinforce_pp(samples, settings):
    task_returns = []
    returns = []
    for sample in samples:
        task_returns += to_go(sample.rewards, settings.gamma)
        returns += to_go(added(sample.rewards, sample.kl_penalties), settings.gamma)
    is_tied = len(set(task_returns)) == 1
    deal_out(centred(returns) if is_tied else standardised(returns), samples)


def gae(samples, settings):
    advantages = []
    for sample in samples:
        values = sample.old_values.tolist()
        rewards = added(sample.rewards, sample.kl_penalties)
        errors = [
            reward + settings.gamma * next_value - value
            for reward, value, next_value in zip(rewards, values, [*values[1:], 0.0], strict=True)
        ]
        own_advantages = to_go(errors, settings.gamma * settings.gae_lambda)
        sample.returns = added(own_advantages, values)
        advantages += own_advantages
    deal_out(standardised(advantages), samples)


ESTIMATORS = {"grpo": grpo, "rloo": rloo, "turn_grpo": turn_grpo, "reinforce_pp": reinforce_pp, "gae": gae}
