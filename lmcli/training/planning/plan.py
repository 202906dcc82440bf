"""Everything that decides a run's result, settled before the first step and stored with the run."""

import math
from dataclasses import dataclass
from typing import Literal

Decay = Literal["linear", "cosine", "late"]


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    steps: int | None  # either steps or seconds gives the length
    seconds: float | None
    batch: int
    seed: int
    optimizer: Literal["adamw", "muon"]
    lr: float
    warmup: float  # steps from 1 up; below 1, a share of the run
    decay: Decay
    weight_decay: float
    beta2: float
    epsilon: float
    # The defaults are those of the runs that were stored without these.
    clip_norm: float = 1.0
    late_decay_share: float = 0.4
    momentum: float = 0.95  # Muon's
    embedding_lr_scale: float = 1.0
    segment_lr_scale: float = 1.0
    whole_lr_scale: float = 1.0  # under LoRA, for the weights that are trained whole
    micro_batch_tokens: int
    log_every: int
    evaluate_every: int | None  # steps; None is at each tenth of the run
    best_metric: str | None = None  # keep the weights that score highest on it, not the last ones
    keeps_last: bool = False  # all the same, where the metric would choose by luck

    def progress(self, step: int, elapsed_seconds: float) -> float:
        """The share of the run that is done after `step` steps."""
        return step / self.steps if self.steps else elapsed_seconds / (self.seconds or math.inf)

    def learning_rate(self, step: int, elapsed_seconds: float) -> float:
        """For the step that follows `step` finished ones. Neither the first nor the last has a rate of 0."""
        done = min(1.0, self.progress(step, elapsed_seconds))
        if self.warmup >= 1:
            warm = (step + 1) / self.warmup
            warm_share = self.warmup * done / step if step else 0.0
        else:
            warm = max(self.progress(step + 1, elapsed_seconds), 1e-4) / self.warmup if self.warmup else 1.0
            warm_share = self.warmup
        if warm < 1:
            return self.lr * warm
        decay_start = max(warm_share, 1 - self.late_decay_share) if self.decay == "late" else warm_share
        left = min(1.0, (1 - done) / (1 - decay_start)) if decay_start < 1 else 1.0
        return self.lr * ((1 - math.cos(math.pi * left)) / 2 if self.decay == "cosine" else left)
