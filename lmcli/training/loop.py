"""The training loop."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmcli import events
from lmcli.data.order import mix
from lmcli.errors import LmcliError
from lmcli.model.files.folder import load_network
from lmcli.model.lora import lora_layers
from lmcli.model.network import Network
from lmcli.runtime.device import forget_shapes, seed_generators
from lmcli.runtime.ranks import Ranks
from lmcli.runtime.signals import StopRequest
from lmcli.tasks.base import Criterion, Example
from lmcli.training.checkpoints import LoopState, load_checkpoint, newest_whole_checkpoint, save_checkpoint
from lmcli.training.gradients import Gradients
from lmcli.training.log import MetricsLog
from lmcli.training.optimizers import Optimizers
from lmcli.training.pace import Pace
from lmcli.training.parallel.weights import Weights, unsharded
from lmcli.training.peaks import peak_flops, step_flops
from lmcli.training.planning.plan import TrainingPlan
from lmcli.training.prefetch import BatchPrefetcher

# Among a checkpoint's tensors, these name the kept weights and, under LoRA, the present ones.
_BEST, _TRAINED = "best:", "trained:"
_SAMPLED_STEPS = 16  # from which a compiled step takes its capacities


@dataclass(frozen=True)
class TrainingJob:
    """What is trained."""

    network: Network
    objective: Criterion
    examples_at: Callable[[int], Sequence[Example]]  # this rank's share of a step
    evaluate: Callable[[bool], dict[str, Any]]  # held-out metrics; told whether the run is at its end
    write_model: Callable[[Path], None]
    any_examples: Iterable[Example] = ()  # a sharded rank that has run out of work runs the first, to no effect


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


class _Agreement(NamedTuple):
    signal_number: int
    leave: bool
    save: bool
    compiled: bool  # some rank spent this step compiling


class TrainingLoop:
    def __init__(
        self, job: TrainingJob, plan: TrainingPlan, saving: Saving, ranks: Ranks, weights: Weights | None = None
    ):
        self.job, self.plan, self.saving, self.ranks = job, plan, saving, ranks
        self.network, self.weights = job.network, weights or unsharded(job.network, ranks)
        self._has_lora = bool(lora_layers(job.network))
        self.optimizers = Optimizers(job.network, plan, self.weights)
        self.state = LoopState(micro_batch_tokens=plan.micro_batch_tokens)
        self.best_weights: dict[str, Tensor] = {}
        if checkpoint := ranks.from_leader(lambda: str(newest_whole_checkpoint(saving.folder) or "")):
            self._restore(Path(checkpoint))
        self.gradients = Gradients(job.network, job.objective, ranks, self.state.micro_batch_tokens, self.weights)
        self.log = MetricsLog(saving.folder, self.state.log_bytes)
        self._losses: list[Tensor] = []  # since the last logged line; left on the device, so no step waits
        self._figures: dict[str, float] = {}
        self._saved_at = self._started = time.monotonic()
        self._prefetcher = BatchPrefetcher(job.examples_at, self.gradients, plan.steps)
        self._pace = Pace(peak_flops(self.network.device, self.network.compute_dtype))
        self._ranks_compile = False

    def compile(self) -> None:
        steps = self.plan.steps or _SAMPLED_STEPS
        sampled = sorted({steps * index // _SAMPLED_STEPS for index in range(_SAMPLED_STEPS)})
        self.gradients.compile([self.job.examples_at(step) for step in sampled])
        self._ranks_compile = True

    def _restore(self, checkpoint: Path) -> None:
        self.state, tensors = load_checkpoint(checkpoint)
        if self._has_lora:
            for name, weight in self.optimizers.parameters.items():
                weight.detach().copy_(self.weights.held_like(tensors.pop(_TRAINED + name), weight))
        else:
            self.weights.load(load_network(checkpoint).state_dict())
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
        own = map(self.weights.own_part, self.optimizers.parameters.values())
        if self.ranks.total([int(not torch.stack([part.isfinite().all() for part in own]).all())])[0]:
            raise self._diverged(self.state.step)

    def _save(self) -> Path | LmcliError | None:
        """The leader writes, and the others wait for it."""
        state, saving = self.state, self.saving
        state.micro_batch_tokens = self.gradients.capacity
        state.recompute_activations = self.network.transformer.recompute_activations
        state.loss_scaler = self.optimizers.scaler.state_dict()
        tensors = {name: tensor for name, tensor in self.optimizers.state_tensors() if self.ranks.is_leader}
        tensors |= {_BEST + name: best for name, best in self.best_weights.items()}
        saved: Path | LmcliError | None = None
        self._prefetcher.wait()  # it asks the network for its device, and gathered weights are on the CPU
        with self.weights.gathered():
            if self.ranks.is_leader:
                trained = self.optimizers.parameters if self._has_lora else {}
                tensors |= {_TRAINED + name: self.network.get_parameter(name).detach() for name in trained}
                try:
                    self.log.flush()
                    state.log_bytes = self.log.size
                    saved = save_checkpoint(saving.folder, state, tensors, self.job.write_model, saving.keep)
                except LmcliError as error:
                    saved = error
        self.ranks.gather(b"")
        self._saved_at = time.monotonic()
        return saved

    def step(self) -> tuple[float, Sequence[Example]]:
        """Queue one step on the device, without waiting for it. Returns its learning rate and examples."""
        state = self.state
        seed_generators(self.network.device, mix(self.plan.seed, state.step, self.ranks.index))  # for dropout
        examples, prepared = self._prefetcher.take(state.step)
        lr = self.plan.learning_rate(state.step, state.seconds)
        self._losses.append(self.gradients.compute(examples, self.optimizers.scaler.scale, prepared))
        self.optimizers.step(lr)
        forget_shapes(self.network.device, state.step)
        state.step += 1
        state.tokens += self.gradients.step_tokens
        return lr, examples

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
        state, main = self.state, None if self.plan.keeps_last else self.plan.best_metric
        metrics = self.job.evaluate(at_end)
        if shown := [f"{name} {value:.4g}" for name, value in metrics.items() if value is not None]:
            events.note(f"Step {state.step:,}, held out: {', '.join(shown)}")
        # The loss breaks ties, as between early epochs that all score 0.
        kept, sign = state.kept_metrics, -1 if main == "loss" else 1
        if main and kept and (sign * metrics[main], -metrics["loss"]) <= (sign * kept[main], -kept["loss"]):
            return metrics
        state.kept_step, state.kept_metrics = state.step, metrics
        if main and not at_end:
            weights = self.network.state_dict()
            self.best_weights = {
                name: self.weights.whole(weights[name]).to("cpu", copy=True) for name in self.optimizers.parameters
            }
        return metrics

    def _record(self, lr: float, progress: float, evaluate: bool) -> None:
        state = self.state
        entry: dict[str, Any] = {"step": state.step, "loss": self._figures["loss"], "lr": lr, "tokens": state.tokens}
        entry["seconds"] = round(state.seconds, 3)
        if evaluate and (metrics := self._evaluate(at_end=progress >= 1)):
            entry["dev"] = metrics
        if self.ranks.is_leader:
            self.log.add(entry)

    def _show(self, progress: float) -> None:
        state, plan = self.state, self.plan
        figures = self._figures | self._pace.figures(plan.steps and plan.steps - state.step)
        if plan.steps:
            events.emit(events.Progress("Training", state.step, plan.steps, "steps", figures, progress >= 1))
        else:
            figures["seconds_left"] = max(0.0, (plan.seconds or 0) - state.seconds)
            events.emit(events.Progress("Training", state.seconds, plan.seconds, "seconds", figures, progress >= 1))

    def _agree(self, stop: StopRequest, compile_seconds: float) -> _Agreement:
        """Clocks, signals, memory and compilers differ between ranks, so they settle on one view."""
        now, saving, gradients = time.monotonic(), self.saving, self.gradients
        own = [now - self._started, compile_seconds, stop.signal_number, now >= saving.leave_at]
        own += [now - self._saved_at >= saving.every_seconds, -gradients.capacity]
        own += [self.network.transformer.recompute_activations, bool(gradients.compile_failure)]
        agreed = self.ranks.maximum(list(map(float, own)))
        seconds, compile_seconds, number, leave, save, capacity, recompute, failed = agreed
        # The clock stops for compiling, which would otherwise use up the warm-up of a run with --time.
        self._started += compile_seconds
        self.state.seconds = max(self.state.seconds, seconds - compile_seconds)
        gradients.adopt(int(-capacity), bool(recompute))
        if failed and self._ranks_compile:
            self._ranks_compile = False
            gradients.share_compile_failure()
        by_count = saving.every_steps is not None and self.state.step % saving.every_steps == 0
        return _Agreement(int(number), bool(leave or number), bool(save) or by_count, compile_seconds > 0)

    def run(self, stop: StopRequest) -> Outcome:
        with closing(self._prefetcher):
            return self._run(stop)

    def _run(self, stop: StopRequest) -> Outcome:
        state, plan, pace = self.state, self.plan, self._pace
        self._started = time.monotonic() - state.seconds
        progress, first_step = 0.0, state.step + 1
        while progress < 1:
            began, passes = time.monotonic(), self.gradients.passes
            graphs = passes.graph_count
            lr, examples = self.step()
            signal_number, leave, save, compiled = self._agree(
                stop, (time.monotonic() - began) * (passes.graph_count > graphs)
            )
            progress = plan.progress(state.step, state.seconds)
            evaluate = self._evaluation_is_due(progress) or progress >= 1
            logged = evaluate or leave or save or state.step % plan.log_every == 0
            if logged:
                self._figures["loss"] = self._mean_loss()
            ended = time.monotonic()
            if state.step > first_step and not compiled:  # a first step also warms up allocators and kernels
                flops = step_flops(self.network.config, examples, self._has_lora) if pace.peak_flops else 0.0
                pace.add_step(ended - began, self.gradients.step_tokens, flops)
            if logged:
                self._record(lr, progress, evaluate)
            self._show(progress)
            if progress < 1 and (leave or save):
                self._check_weights()
                saved = self._save()
                if leave:
                    return Outcome(state, False, signal_number, saved)
                if isinstance(saved, LmcliError):
                    events.warn(f"No checkpoint at step {state.step:,}, but training goes on: {saved}")
            pace.add_pause(time.monotonic() - ended)
        if state.kept_step != state.step:
            self.weights.load(self.best_weights, strict=False)
        return Outcome(state, True)
