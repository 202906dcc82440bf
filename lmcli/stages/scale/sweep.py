"""`lmcli scale sweep`: a grid of small pretrainings, each an ordinary run in the sweep's folder."""

import math
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

from lmcli import events
from lmcli.data.shards import open_shards
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError, Interrupted
from lmcli.model.init.head_start import can_have_head_start
from lmcli.options.fields import as_list, as_names, parse_count
from lmcli.options.scale import SweepOptions
from lmcli.options.training import PretrainOptions
from lmcli.reporting.wording import compact
from lmcli.results import SweepResult
from lmcli.runtime.device import choose_hardware
from lmcli.runtime.ranks import launched_rank_count
from lmcli.runtime.signals import stops_heard
from lmcli.scaling.drafts import Draft
from lmcli.scaling.grid import Cell, default_lengths, grid_faults, grid_of
from lmcli.scaling.points import held_out_loss
from lmcli.scaling.shapes import Shape, count_parameters, parse_shape
from lmcli.stages.api import command
from lmcli.stages.scale.machine import whole_machine_flops
from lmcli.stages.train.pretrain import pretrain
from lmcli.stages.train.pretrain_inputs import corpus_or_origins, open_texts, pretraining_tokenizer
from lmcli.stages.train.resuming import find_earlier_run, identity_of, resume_command, runs_with_flags
from lmcli.stages.train.training_run import MOST_SECONDS_WITHOUT_GPUS, spoken_duration
from lmcli.store.manifest import Manifest, read_manifest
from lmcli.store.output import Output, check_output, result_line, work_folder
from lmcli.store.ownership import written
from lmcli.store.workspace import cache_folder
from lmcli.tasks.objectives import OBJECTIVES

_DEFAULT_SIZES = ["1x128", "2x128", "3x192", "4x256"]
_STEP = ("batch", "max_length")
Result = dict[str, Any]


@command(SweepOptions, keeps_data=True)
def scale_sweep(options: SweepOptions) -> SweepResult:
    if launched_rank_count():
        raise InputError("a sweep starts its own ranks, so it cannot run under torchrun. Use --gpus or --procs.")
    check_output(options.out, options.overwrite, options.resume)
    sweep = _Sweep(options)
    return cast(SweepResult, sweep.plan() if options.dry_run else sweep.run())


class _Sweep:
    def __init__(self, options: SweepOptions):
        self.objective, self.options = options.objective, options
        self._leave_at = time.monotonic() + float(options.stop_after or math.inf)
        self._shapes = None if options.sizes is None else list(map(parse_shape, as_list(options.sizes)))
        self._lengths = (
            None if options.tokens is None else [parse_count(n, "--tokens") for n in as_list(options.tokens)]
        )
        self.hardware = choose_hardware(options.device, options.precision, options.gpus, options.procs)
        self._open_corpus(as_names(options.corpus))
        self.earlier = find_earlier_run(options, self.identity, "sweep") if options.resume else None
        self._settle()

    def _open_corpus(self, sources: list[str]) -> None:
        """Once, so that every run has the same inputs though they were piped, or the workspace changes."""
        options = self.options
        folder = pretraining_tokenizer(options.tokenizer, sources)
        self.tokenizer = Tokenizer.load(folder)
        sources, reading = corpus_or_origins(sources, options.corpus_reading, folder)
        each = options.as_options(PretrainOptions, objective=self.objective, tokens=None, overwrite=False, resume=True)
        known = identity_of(self.objective, each, {"the tokenizer": self.tokenizer.fingerprint})
        cache, sentences = cache_folder(options.cache_dir), OBJECTIVES[self.objective].reads_sentences
        texts = open_texts(
            lambda names, reading: open_shards(names, self.tokenizer, reading, cache, sentences=sentences),
            sources,
            as_names(options.dev or None),
            reading,
            runs_with_flags(options, known, "sweep"),
        )
        self.reading, self.shards, self.dev = texts
        train, held_out = (self.shards.stream(), self.dev.stream()) if self.dev else self.shards.split()
        if held_out is None:
            raise InputError(
                "the corpus is too small to hold any of it out, and a sweep needs a loss. Give --dev FILE."
            )
        self.corpus_tokens, self.identity = len(train), known | texts.contents
        read_as = asdict(reading)
        del read_as["edition"]  # which each run takes from the sweep's folder
        read_as["text_column"] = read_as.pop("text_columns") or None
        read_as |= {"corpus": self.shards.sources, "tokenizer": str(folder), "dev": self.dev and self.dev.sources[0]}
        self.each = replace(each, **read_as)  # of every run, but for its size and length

    def _settle(self) -> None:
        options, stored = self.options, self.earlier[1].settings if self.earlier else {}
        shapes = self._shapes or list(map(parse_shape, stored.get("sizes", _DEFAULT_SIZES)))
        draft = Draft(self.objective, self.tokenizer.vocab_size, options.recipe, options.arch)
        # The recipe's step grows with the width, and losses over windows of two lengths do not compare.
        defaults = draft.defaults(min(shapes, key=lambda shape: shape.width))
        step = {name: stored.get(name) or getattr(options, name) or getattr(defaults, name) for name in _STEP}
        self.draft = replace(draft, mask_rate=options.mask_rate, **step)
        self.each = replace(self.each, **step)
        if options.gpus:  # those that there are, or each run would warn again
            self.each.gpus = 0 if self.hardware.lacks_gpus else self.hardware.rank_count
        lengths = (
            self._lengths or stored.get("tokens") or default_lengths(self.corpus_tokens, self.hardware.device.type)
        )
        self.cells = grid_of(shapes, lengths, self._parameters)
        self.settings = {
            "task": self.objective,
            "corpus": self.shards.sources,
            "corpus_options": asdict(self.reading),
            "dev": self.dev and self.dev.sources,
            "sizes": list(dict.fromkeys(map(str, shapes))),
            "tokens": sorted(set(lengths)),
            **step,
            # Its runs follow this, so that they share one recipe wherever and whenever each is trained.
            "tuned_for_cpu": stored.get("tuned_for_cpu", not stored and self.hardware.device.type == "cpu"),
            "identity": self.identity,
        }
        shapes = [*shapes, *map(parse_shape, stored.get("sizes", ()))]  # the fit will have the earlier runs too
        whole = grid_of(shapes, [*lengths, *stored.get("tokens", ())], self._parameters)
        for fault in grid_faults(whole, self.objective, self.corpus_tokens, math.prod(step.values())):
            events.warn(fault)
        if options.recipe == "fast" and len({can_have_head_start(self.draft.config(shape)) for shape in shapes}) > 1:
            events.warn(
                "Only widths of 128 and up get the recipe's head start, so one law will not fit all of these sizes."
            )

    def _parameters(self, shape: Shape) -> int:
        return count_parameters(self.draft.config(shape), "all")

    def _is_done(self, cell: Cell) -> bool:
        if self.earlier is None:
            return False
        path, sweep = self.earlier
        manifest = read_manifest((path if sweep.finished else work_folder(path)) / cell.name)
        return manifest is not None and manifest.finished

    def plan(self) -> Result:
        flops, device = whole_machine_flops(self.hardware), self.hardware.device.type
        runs: list[Result] = [
            {"name": cell.name, "size": str(cell.shape), "parameters": self._parameters(cell.shape)}
            | {"tokens": cell.tokens, "finished": self._is_done(cell)}
            | {"estimated_seconds": round(cell.tokens / self.draft.tokens_per_second(cell.shape, flops, device), 1)}
            for cell in self.cells
        ]
        left = [run["estimated_seconds"] for run in runs if not run["finished"]]
        settings = self.settings
        events.note(
            f"Sweep: {self.objective} at {', '.join(settings['sizes'])}, each on "
            f"{', '.join(map(compact, settings['tokens']))} tokens; {len(left)} of {len(runs)} runs to do"
            + (f", in about {spoken_duration(sum(left))}." if left else ".")
        )
        if self.hardware.lacks_gpus and sum(left) > MOST_SECONDS_WITHOUT_GPUS:
            raise InputError(
                f"no GPU can be used, and this sweep takes about {spoken_duration(sum(left))} on the CPU. "
                "Pass --device cpu to run it anyway, or shorten it with --tokens."
            )
        shown = {name: value for name, value in settings.items() if name != "identity"}
        shown |= {"corpus_tokens": self.corpus_tokens, "runs": runs, "estimated_seconds": round(sum(left))}
        return {"kind": "plan", **shown}

    def _train(self, cell: Cell, folder: Path) -> bool:
        """Whether the run has finished, and not left at --stop-after."""
        left = self._leave_at - time.monotonic()
        if left <= 0:
            return False
        own: Result = cell.shape.options | {"tokens": cell.tokens, "out": str(folder / cell.name)}
        own["stop_after"] = left if math.isfinite(left) else None
        earlier_stops = len(stops_heard)
        with events.without_notes():
            result = pretrain(**vars(self.each) | own)
        # A run that is told to stop after its last step just finishes, and the sweep would go on to the next.
        if stops := stops_heard[earlier_stops:]:
            raise Interrupted("stopped.", stops[0])
        if result["kind"] != "model":
            return False
        if (loss := held_out_loss(result["metrics"])) is None:
            raise InputError("has no held-out loss, which a sweep needs. Give --dev FILE.", folder / cell.name)
        events.note(f"Held-out loss {loss:.4f}, after {spoken_duration(result['seconds'])}.")
        return True

    def run(self) -> Result:
        options, out = self.options, self.earlier[0] if self.earlier else self.options.out
        left = [cell for cell in self.cells if not self._is_done(cell)]
        if self.earlier and self.earlier[1].finished and not left:
            events.note(f"{out} has already finished.")
            return result_line(*self.earlier)
        self.plan()
        manifest = Manifest("sweep", self.settings, self.shards.hashes | (self.dev.hashes if self.dev else {}))
        if self.earlier and self.earlier[1].finished:  # it grows in place, where a replacement would start empty
            manifest.write(self.earlier[0])
        origin = Path(str(self.each.tokenizer))
        with Output(out, "sweep", manifest, options.overwrite, self.earlier is not None, origin) as output:
            again = resume_command(options, output.path, self.settings, tokenizer=str(self.each.tokenizer))
            for number, cell in enumerate(left, len(self.cells) - len(left) + 1):
                place = f"run {number} of {len(self.cells)}"
                try:
                    events.note(f"{place.capitalize()}: {cell.shape} on {compact(cell.tokens)} tokens.")
                    is_finished = self._train(cell, output.folder)
                except Interrupted as stop:
                    raise Interrupted(f"stopped in {place}. To go on: {again}", stop.exit_status - 128) from stop
                if not is_finished:
                    events.note(f"Stopped in {place}. To go on: {again}")
                    return {"kind": "sweep", "path": str(output.path), "task": self.objective, "resume": again}
            return output.finish({"task": self.objective, "runs": _finished_runs(output.folder)})


def _finished_runs(folder: Path) -> list[Result]:
    """Those of earlier grids too."""
    stored = ((child.name, read_manifest(child)) for child, kind in written(folder, "sweep").items() if kind == "model")
    results = [(name, run.result) for name, run in stored if run and run.finished and run.kind == "model"]
    runs = [
        {"name": name, "parameters": own["parameters"], "tokens": own["tokens"], "loss": held_out_loss(own["metrics"])}
        for name, own in results
    ]
    return sorted(runs, key=lambda run: (run["parameters"], run["tokens"]))
