"""What pretrain and finetune share: the plan, the run's folder, resuming, and the way a run ends."""

import math
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lmcli import events
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError, Interrupted, LmcliError
from lmcli.model.config import ModelConfig
from lmcli.model.files.adapter_writer import AdapterWriter
from lmcli.model.files.stored import StoredModel, write_model
from lmcli.model.lora import merge_lora, unload_lora
from lmcli.model.network import Network
from lmcli.model.placement import Placement
from lmcli.options.training import TrainingOptions
from lmcli.runtime.device import fork_rng
from lmcli.runtime.signals import StopRequest, handling_stop_signals
from lmcli.stages.train.low_rank import adapt, check_base_stays, lora_settings
from lmcli.stages.train.model_card import write_model_card
from lmcli.stages.train.resuming import find_earlier_run, identity_of, resume_command
from lmcli.store.manifest import Manifest
from lmcli.store.output import Output, check_output, result_line
from lmcli.store.ownership import ADAPTER
from lmcli.tasks.base import Task
from lmcli.training.checkpoints import prune
from lmcli.training.gradients import micro_batch_tokens
from lmcli.training.loop import Outcome, Saving, TrainingJob, TrainingLoop
from lmcli.training.parallel.weights import Weights, unsharded
from lmcli.training.passes import decide_compiling
from lmcli.training.planning.batch_size import busy_tokens, grown
from lmcli.training.planning.plan import TrainingPlan
from lmcli.training.planning.recipes import Recipe

MOST_SECONDS_WITHOUT_GPUS = 30 * 60
_FROM_EARLIER = "Mend that, then go on from the last checkpoint, or from the start:"


def spoken_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} h"


class TrainingRun(ABC):
    """Every rank reads the inputs (in the constructor) and builds the job; the leader alone settles and writes."""

    spec: type[Task]
    tokenizer: Tokenizer
    source: StoredModel | None
    counts: np.ndarray | None = None  # of each token in a corpus
    origin: Path  # the folder of the tokenizer or model that the run starts from
    inputs: dict[str, str]  # path -> hash, for the manifest
    contents: dict[str, str | None]  # role -> hash, for --resume

    def __init__(self, options: TrainingOptions, placement: Placement):
        self.task, self.options, self.placement = self.spec.name, options, placement
        self.lora: int | None = getattr(options, "lora", None)
        self.is_sharded = getattr(options, "shard", False) and placement.ranks.count > 1
        self._leave_at = time.monotonic() + float(options.stop_after or math.inf)
        placement.ranks.from_leader(lambda: check_output(options.out, options.overwrite, options.resume))

    @abstractmethod
    def settle(self) -> dict[str, Any]:
        """Resolve every default, as JSON. A resumed run reuses the stored answer."""

    @abstractmethod
    def config(self, settings: dict[str, Any]) -> ModelConfig: ...

    @abstractmethod
    def job(self, settings: dict[str, Any]) -> TrainingJob: ...

    def before_training(self, settings: dict[str, Any]) -> None:
        """On every rank, once the run has its folder."""
        return

    def after_training(self, loop: TrainingLoop, settings: dict[str, Any]) -> None:
        """On every rank, once the network has the weights that are kept."""
        return

    def remember(self, settings: dict[str, Any], **found: Any) -> None:
        """Add to the stored settings, for the model's users or for a resumed run."""

        def write() -> None:
            self._output.manifest.settings |= found
            self._output.manifest.write(self._output.folder)

        settings |= found
        self.placement.ranks.from_leader(write)

    def more_results(self, network: Network) -> dict[str, Any]:
        return {}

    def steps_asked(self, steps_per_epoch: float, tokens_per_step: float) -> int | None:
        options = self.options
        if options.epochs is not None:
            return math.ceil(options.epochs * steps_per_epoch)
        return options.steps if options.tokens is None else math.ceil(int(options.tokens) / tokens_per_step)

    def sized_for_device(
        self, recipe: Recipe, width: int, useful_tokens: float, length: Callable[[int], tuple[int, float]]
    ) -> Recipe:
        busy = 0 if self.options.batch else busy_tokens(self.placement.hardware, width)
        return grown(recipe, busy, useful_tokens, length) if busy else recipe

    def plan(self, recipe: Recipe, config: ModelConfig, steps: int | None, **rest: Any) -> dict[str, Any]:
        options, recipe = self.options, recipe.for_lora() if self.lora else recipe
        device, shards = self.placement.hardware.device, self.placement.ranks.count if self.is_sharded else 1
        capacity = options.micro_batch_tokens or micro_batch_tokens(config, device, bool(self.lora), shards)
        plan = TrainingPlan(
            steps=steps,
            seconds=None if options.time is None else float(options.time),
            batch=options.batch or recipe.batch,
            seed=options.seed,
            optimizer=options.optimizer or recipe.optimizer,
            lr=options.lr or recipe.lr,
            warmup=recipe.warmup(steps) if options.warmup is None else options.warmup,
            decay=recipe.decay,
            weight_decay=recipe.weight_decay if options.weight_decay is None else options.weight_decay,
            beta2=recipe.beta2,
            epsilon=recipe.epsilon,
            late_decay_share=recipe.late_decay_share,
            momentum=recipe.momentum,
            embedding_lr_scale=recipe.embedding_lr_scale,
            segment_lr_scale=recipe.segment_scale(options.lr or recipe.lr),
            whole_lr_scale=recipe.whole_lr_scale,
            micro_batch_tokens=capacity,
            log_every=options.log_every or (1 if steps and steps <= 100 else 10),
            **rest,
        )
        return asdict(plan)

    def _announce(self, settings: dict[str, Any]) -> None:
        config, plan, seconds = self.config(settings), settings["plan"], settings["estimated_seconds"]
        length = f"{plan['steps']:,} steps" if plan["steps"] else "as many steps as fit,"
        events.note(
            f"Plan: {self.task} on a {config.family} of {config.layers} x {config.width}; {length} of "
            f"{plan['batch']} sequences up to {settings['max_length']} tokens; {plan['optimizer']} at "
            f"{plan['lr']:g}; about {spoken_duration(seconds)}."
        )
        if self.placement.hardware.lacks_gpus and seconds > MOST_SECONDS_WITHOUT_GPUS:
            raise InputError(
                f"no GPU can be used, and this plan takes about {spoken_duration(seconds)} on the CPU. "
                "Pass --device cpu to run it anyway, or shorten it with --time."
            )

    def _with_hardware(self, settings: dict[str, Any]) -> dict[str, Any]:
        config = self.config(settings)
        hardware = self.placement.decide(
            config.head_size, config.attention_dropout > 0, settings.get("hardware"), bias=config.position_bias
        )
        device, seconds = self.placement.hardware.device, settings["estimated_seconds"]
        compiling = decide_compiling(
            self.options.compile, device, config, seconds, getattr(self.options, "freeze", False)
        )
        return settings | {"hardware": hardware, "compile": compiling}

    def _lora_settings(self) -> dict[str, Any]:
        if self.source:
            check_base_stays(self.source, self.options.out, bool(self.lora))
        return lora_settings(self.lora, self.source, self.options.out) if self.lora and self.source else {}

    def _new_settings(self) -> dict[str, Any]:
        settings = {"task": self.task, "recipe": self.options.recipe, **self._lora_settings(), **self.settle()}
        self._announce(settings)
        return self._with_hardware(settings)

    def _shown(self, job: TrainingJob) -> list[dict[str, Any]]:
        return [
            {"tokens": list(map(self.tokenizer.token, example.ids)), **job.objective.shown_targets(example)}
            for example in job.examples_at(0)[:3]
        ]

    def _open(self, stack: ExitStack) -> dict[str, Any]:
        """On the leader: the folder and settings to train with, or the result of a run that is done."""
        options, identity = self.options, identity_of(self.task, self.options, self.contents)
        earlier = find_earlier_run(options, identity, "model") if options.resume else None
        if earlier is None:
            out = options.out
            manifest = Manifest("model", self._new_settings() | {"identity": identity}, self.inputs)
        else:
            out, manifest = earlier
            if manifest.finished:
                events.note(f"{out} has already finished.")
                prune(out, max(options.keep_checkpoints, manifest.settings["keep_checkpoints"]))
                return {"result": result_line(out, manifest)}
            manifest.settings = self._with_hardware(manifest.settings | self._lora_settings())
        manifest.settings["keep_checkpoints"] = options.keep_checkpoints
        output = Output(out, self.task, manifest, options.overwrite, earlier is not None, self.origin)
        self._output = stack.enter_context(output)
        return {"folder": str(self._output.folder), "settings": manifest.settings}

    def _check_same_inputs(self) -> None:
        """Each rank reads for itself, and another machine may have another file under the same name."""
        parts = self.placement.ranks.from_each(lambda: self.contents)
        for index, contents in enumerate(parts):
            if differing := [role for role, content in parts[0].items() if contents[role] != content]:
                raise InputError(f"{differing[0]} differs between ranks 0 and {index}. Give them the same files.")

    def _leave(self, outcome: Outcome, command: str) -> dict[str, Any]:
        cause = f" by {signal.Signals(outcome.signal_number).name}" if outcome.signal_number else ""
        when = f"{cause} at step {outcome.state.step:,}"
        if not isinstance(outcome.saved, Path):
            raise LmcliError(f"stopped{when}, but not saved: {outcome.saved} {_FROM_EARLIER} {command}")
        saved = f"{when}, saved in {outcome.saved}. To go on: {command}"
        if outcome.signal_number:
            raise Interrupted(f"stopped{saved}", outcome.signal_number)
        events.note(f"Stopped{saved}")
        return {"kind": "checkpoint", "path": str(outcome.saved), "task": self.task, "resume": command}

    def _finish(self, loop: TrainingLoop) -> dict[str, Any]:
        output, job, state = self._output, loop.job, loop.state
        if self.lora:
            job.write_model(output.folder / ADAPTER)
            unload_lora(job.network)
        result = {"task": self.task, "metrics": state.kept_metrics, "parameters": job.network.parameter_count}
        result |= {"steps": state.step, "kept_step": state.kept_step, "tokens": state.tokens}
        result["seconds"] = round(state.seconds, 1)
        result |= self.more_results(job.network)
        loop.log.flush()
        self._write_whole_model(output.folder)
        if self.lora:
            replace(output.manifest, kind="adapter", finished=True, result=result).write(output.folder / ADAPTER)
        write_model_card(output.folder, job.network.config, self.spec.pipeline, output.manifest.settings, result)
        return output.finish(result)

    def _close(self, loop: TrainingLoop, outcome: Outcome) -> dict[str, Any]:
        """On the leader: write the model, or say how to go on."""
        output, keep, settings = self._output, self.options.keep_checkpoints, self._output.manifest.settings
        command = resume_command(self.options, output.path, settings, model=settings.get("teacher", settings["model"]))
        if failure := loop.gradients.compile_failure:
            settings["compile"] |= {"used": False, "reason": f"compiling failed: {failure}"}
        if not outcome.finished:
            return self._leave(outcome, command)
        # A spare checkpoint is larger than the model, so on a full disk this makes the room.
        prune(output.folder, max(1, keep))
        try:
            line = self._finish(loop)
        except LmcliError as error:
            raise LmcliError(f"{error} {_FROM_EARLIER} {command}") from error
        prune(output.path, keep)
        return line

    def _with_lora(self, job: TrainingJob, source: StoredModel, settings: dict[str, Any]) -> TrainingJob:
        """The job's checkpoints are then adapters."""
        adapt(job.network, source, settings, self.placement.hardware.dtype)
        save = AdapterWriter(source.base, source.adapter, settings["lora"]).save

        def write(folder: Path) -> None:
            write_model(folder, job.network, self.tokenizer, settings["context"], self.counts, save)

        return replace(job, write_model=write)

    def _weights(self, job: TrainingJob) -> Weights:
        network, ranks = job.network, self.placement.ranks
        if not self.is_sharded:
            if getattr(self.options, "shard", False):
                events.warn("--shard has only one rank to give the weights to. Add --gpus N, or --procs N on a CPU.")
            return unsharded(network, ranks)
        from lmcli.training.parallel.sharded import ShardedWeights

        spare_pass = partial(job.objective.summed_losses, network, list(islice(job.any_examples, 1)))
        weights = ShardedWeights(network, ranks, self.placement.hardware.device, spare_pass)
        held = sum(weights.own_part(weight).numel() for weight in network.parameters())
        events.note(f"Sharded: a rank holds up to {held:,} of the {network.parameter_count:,} weights.")
        return weights

    def loop(self, settings: dict[str, Any], saving: Saving) -> TrainingLoop:
        job = self.job(settings)
        self._write_whole_model = job.write_model
        if self.lora and self.source:
            job = self._with_lora(job, self.source, settings)
        self.placement.place(job.network, settings["hardware"], moves=not self.is_sharded)
        job.network.transformer.recompute_activations = self.options.activation_checkpointing
        loop = TrainingLoop(job, TrainingPlan(**settings["plan"]), saving, self.placement.ranks, self._weights(job))
        loop.gradients.capacity = self.options.micro_batch_tokens or loop.gradients.capacity
        return loop

    def _choose_step(self, loop: TrainingLoop, compiling: dict[str, Any]) -> None:
        if compiling["used"]:
            events.note(f"Step: compiled ({compiling['reason']}). The first one waits for the compiler.")
            loop.compile()
        elif loop.network.device.type == "cuda" or compiling["requested"] == "on":
            events.note(f"Step: eager ({compiling['reason']}).")

    @classmethod
    def result(cls, options: Any, placement: Placement) -> list[dict[str, Any]]:
        """The one result line, as `run_placed` takes it."""
        device = placement.hardware.device
        # Inside another program: whatever mode that has put torch in, and without using up its random numbers.
        with (
            fork_rng(device),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            return [cls(options, placement).run()]

    def run(self) -> dict[str, Any]:
        options, ranks = self.options, self.placement.ranks
        if options.dry_run:
            settings = self._new_settings()
            return {"kind": "plan", **settings, "examples": self._shown(self.job(settings))}
        self._check_same_inputs()
        with ExitStack() as stack:
            opened = ranks.from_leader(lambda: self._open(stack))
            if "result" in opened:
                return opened["result"]
            settings = opened["settings"]
            self.before_training(settings)
            interval, keep = float(options.save_interval), options.keep_checkpoints
            loop = self.loop(
                settings, Saving(Path(opened["folder"]), options.save_every, interval, keep, self._leave_at)
            )
            self._choose_step(loop, settings["compile"])
            # Until the model is written: a signal after the last step must not lose it.
            with handling_stop_signals(stop := StopRequest(impatient=ranks.count == 1)):
                outcome = loop.run(stop)
                if outcome.finished:
                    if self.lora:
                        with loop.weights.gathered(to_change=True):
                            merge_lora(loop.network)  # so that the last scores are the merged model's own
                    self.after_training(loop, settings)
                with loop.weights.gathered() if outcome.finished else nullcontext():
                    return ranks.from_leader(lambda: self._close(loop, outcome))
