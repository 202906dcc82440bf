"""The training loop."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmcli import events
from lmcli.data.order import mix
from lmcli.errors import LmcliError
from lmcli.model.folder import load_network
from lmcli.model.network import Network
from lmcli.runtime.device import forget_shapes
from lmcli.runtime.ranks import Ranks
from lmcli.runtime.signals import StopRequest
from lmcli.tasks.base import Example, Objective
from lmcli.training.checkpoints import LoopState, load_checkpoint, newest_whole_checkpoint, save_checkpoint
from lmcli.training.gradients import Gradients
from lmcli.training.log import MetricsLog
from lmcli.training.optimizers import Optimizers
from lmcli.training.plan import TrainingPlan

_BEST = "best:"  # names the kept weights among a checkpoint's tensors


@dataclass(frozen=True)
class Job:
    """What is trained."""

    network: Network
    objective: Objective
    examples_at: Callable[[int], Sequence[Example]]  # of a step, on every rank alike
    evaluate: Callable[[bool], dict[str, Any]]  # held-out metrics; told whether the run is at its end
    write_model: Callable[[Path], None]


@dataclass(frozen=True)
class Saving:
    """When a run saves or leaves. None of it changes the result."""

    folder: Path
    every_steps: int | None = None
    every_seconds: float = 600.0
    keep: int = 0
    leave_at: float = math.inf  # on time.monotonic()


@dataclass(frozen=True)
class Outcome:
    state: LoopState
    finished: bool
    signal_number: int = 0
    # For the leader of a run that left before its end: its checkpoint, or why there is none.
    saved: Path | LmcliError | None = None


class TrainingLoop:
    def __init__(self, job: Job, plan: TrainingPlan, saving: Saving, ranks: Ranks):
        self.job, self.plan, self.saving, self.ranks = job, plan, saving, ranks
        self.network = job.network
        self.optimizers = Optimizers(job.network, plan)
        self.state = LoopState(micro_batch_tokens=plan.micro_batch_tokens)
        self.best_weights: dict[str, Tensor] = {}
        if checkpoint := ranks.from_leader(lambda: str(newest_whole_checkpoint(saving.folder) or "")):
            self._restore(Path(checkpoint))
        self.gradients = Gradients(job.network, job.objective, ranks, self.state.micro_batch_tokens)
        self.log = MetricsLog(saving.folder, self.state.log_bytes)
        self._losses: list[Tensor] = []  # since the last logged line; left on the device, so no step waits
        self._figures: dict[str, float] = {}
        self._saved_at = time.monotonic()

    def _restore(self, checkpoint: Path) -> None:
        self.state, tensors = load_checkpoint(checkpoint)
        self.network.load_state_dict(load_network(checkpoint).state_dict())
        self.network.transformer.recompute_activations |= self.state.recompute_activations
        best = [name for name in tensors if name.startswith(_BEST)]
        self.best_weights = {name.removeprefix(_BEST): tensors.pop(name).clone() for name in best}
        self.optimizers.load_state_tensors(tensors)
        if self.state.loss_scaler:
            self.optimizers.scaler.load_state_dict(self.state.loss_scaler)
        events.note(f"Resuming from {checkpoint}.")

    def _diverged(self, step: int) -> LmcliError:
        return LmcliError(
            f"training diverged: the loss or the weights turned NaN or infinite at step {step}, "
            f"with --lr {self.plan.lr:g}. Start again with a lower --lr.",
            self.saving.folder,
        )

    def _check_weights(self) -> None:
        if not torch.stack([parameter.isfinite().all() for parameter in self.network.parameters()]).all():
            raise self._diverged(self.state.step)

    def _save(self) -> Path | LmcliError | None:
        """The leader writes, and the others wait for it."""
        state, saving = self.state, self.saving
        state.micro_batch_tokens = self.gradients.capacity
        state.recompute_activations = self.network.transformer.recompute_activations
        state.loss_scaler = self.optimizers.scaler.state_dict()
        tensors = self.optimizers.state_tensors() | {_BEST + name: best for name, best in self.best_weights.items()}
        saved: Path | LmcliError | None = None
        if self.ranks.is_leader:
            try:
                self.log.flush()
                state.log_bytes = self.log.size
                saved = save_checkpoint(saving.folder, state, tensors, self.job.write_model, saving.keep)
            except LmcliError as error:
                saved = error
        self.ranks.gather(b"")
        self._saved_at = time.monotonic()
        return saved

    def _step(self) -> float:
        state = self.state
        torch.manual_seed(mix(self.plan.seed, state.step, self.ranks.index))  # for dropout
        examples = self.job.examples_at(state.step)
        lr = self.plan.learning_rate(state.step, state.seconds)
        self._losses.append(self.gradients.compute(examples, self.optimizers.scaler.scale))
        self.optimizers.step(lr)
        forget_shapes(self.network.device, state.step)
        state.step += 1
        state.tokens += sum(map(len, examples))
        return lr

    def _mean_loss(self) -> float:
        losses, self._losses = torch.stack(self._losses).tolist(), []
        for steps_left, loss in zip(range(len(losses) - 1, -1, -1), losses, strict=True):
            if not math.isfinite(loss):
                raise self._diverged(self.state.step - steps_left)
        return sum(losses) / len(losses)

    def _evaluation_is_due(self, progress: float) -> bool:
        if self.plan.evaluate_every:
            return self.state.step % self.plan.evaluate_every == 0
        earlier, self.state.tenths_evaluated = self.state.tenths_evaluated, int(progress * 10)
        return self.state.tenths_evaluated > earlier

    def _evaluate(self, at_end: bool) -> dict[str, Any]:
        self._check_weights()
        state, main = self.state, self.plan.best_metric
        metrics = self.job.evaluate(at_end)
        if shown := [f"{name} {value:.4g}" for name, value in metrics.items() if value is not None]:
            events.note(f"Step {state.step:,}, held out: {', '.join(shown)}")
        # The loss breaks ties, as between early epochs that all score 0.
        kept = state.kept_metrics
        if main and kept and (metrics[main], -metrics["loss"]) <= (kept[main], -kept["loss"]):
            return metrics
        state.kept_step, state.kept_metrics = state.step, metrics
        if main and not at_end:
            self.best_weights = {
                name: weight.to("cpu", copy=True) for name, weight in self.network.state_dict().items()
            }
        return metrics

    def _record(self, lr: float, progress: float, evaluate: bool) -> None:
        state = self.state
        self._figures["loss"] = loss = self._mean_loss()
        entry: dict[str, Any] = {"step": state.step, "loss": loss, "lr": lr, "tokens": state.tokens}
        entry["seconds"] = round(state.seconds, 3)
        if evaluate and (metrics := self._evaluate(at_end=progress >= 1)):
            entry["dev"] = metrics
        if self.ranks.is_leader:
            self.log.add(entry)

    def _show(self, progress: float) -> None:
        state, plan = self.state, self.plan
        figures = self._figures | {"tokens/s": state.tokens / max(state.seconds, 1e-9)}
        figures["seconds_left"] = max(0.0, state.seconds * (1 / max(progress, 1e-9) - 1))
        if plan.steps:
            events.emit(events.Progress("Training", state.step, plan.steps, "steps", figures, progress >= 1))
        else:
            events.emit(events.Progress("Training", state.seconds, plan.seconds, "seconds", figures, progress >= 1))

    def _agree(self, started: float, stop: StopRequest) -> tuple[int, bool, bool]:
        """Clocks, signals and memory differ between ranks, so they settle on one view: (signal, leave, save)."""
        now, saving = time.monotonic(), self.saving
        own = [now - started, stop.signal_number, now >= saving.leave_at, now - self._saved_at >= saving.every_seconds]
        own += [-self.gradients.capacity, self.network.transformer.recompute_activations]
        self.state.seconds, number, leave, save, capacity, recompute = self.ranks.maximum(list(map(float, own)))
        self.gradients.adopt(int(-capacity), bool(recompute))
        by_count = saving.every_steps is not None and self.state.step % saving.every_steps == 0
        return int(number), bool(leave or number), bool(save) or by_count

    def run(self, stop: StopRequest) -> Outcome:
        state, plan = self.state, self.plan
        started = time.monotonic() - state.seconds
        progress = 0.0
        while progress < 1:
            lr = self._step()
            signal_number, leave, save = self._agree(started, stop)
            progress = plan.progress(state.step, state.seconds)
            evaluate = self._evaluation_is_due(progress) or progress >= 1
            if evaluate or leave or save or state.step % plan.log_every == 0:
                self._record(lr, progress, evaluate)
            self._show(progress)
            if progress < 1 and (leave or save):
                self._check_weights()
                saved = self._save()
                if leave:
                    return Outcome(state, False, signal_number, saved)
                if isinstance(saved, LmcliError):
                    events.warn(f"No checkpoint at step {state.step:,}, but training goes on: {saved}")
        if state.kept_step != state.step:
            self.network.load_state_dict(self.best_weights)
        return Outcome(state, True)
