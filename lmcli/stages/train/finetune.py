"""`lmcli finetune`: teach a pretrained model a task from labelled data, and keep its best epoch."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

from lmcli import events
from lmcli.data.files.names import lasting_name
from lmcli.data.order import Order, seeded
from lmcli.data.readers.columns import listed
from lmcli.data.records import ReadOptions, Record
from lmcli.data.splits import training_splits
from lmcli.data.splits.locations import data_paths
from lmcli.errors import InputError
from lmcli.inference.runner import Runner
from lmcli.model.config import ModelConfig, Problem
from lmcli.model.files.stored import StoredModel, write_model
from lmcli.model.network import Network
from lmcli.model.placement import Placement
from lmcli.options.fields import as_names, as_tuple
from lmcli.options.training import FinetuneOptions
from lmcli.results import TrainingResult
from lmcli.runtime.device import measure_flops
from lmcli.stages.api import command
from lmcli.stages.evaluate import write_mistakes
from lmcli.stages.inputs import model_files, newest_pretrained_model
from lmcli.stages.on_ranks import run_placed
from lmcli.stages.train.adaptation import Adaptation
from lmcli.stages.train.calibrating import Calibration, HeldOutAnswers, fold_into_head
from lmcli.stages.train.resuming import identity_of, runs_with_flags
from lmcli.stages.train.training_run import TrainingRun
from lmcli.stages.train.trials import cross_validate, over_seeds, scores_of_seed
from lmcli.store.manifest import file_hash
from lmcli.store.single_file import OutputFile
from lmcli.store.workspace import cache_folder
from lmcli.tasks.base import BatchRunner, Example
from lmcli.tasks.own_data import content_hash, path_identity
from lmcli.tasks.registry import check_flags, task_named
from lmcli.tasks.supervised.common.base import SupervisedTask, TaskSettings, parts_of, sequences_of
from lmcli.tasks.supervised.common.extremes import LOW_AND_HIGH, Extremes
from lmcli.tasks.supervised.common.features import FeatureCache
from lmcli.training.gradients import share_of_rank
from lmcli.training.loop import TrainingJob, TrainingLoop
from lmcli.training.planning import sizing
from lmcli.training.planning.finetuning_recipes import EPOCHS, finetuning_epochs, finetuning_recipe

_FEWEST_TO_CHOOSE_BY = 100  # held-out examples; on fewer, the best epoch is the luckiest one
_MEASURED_EXAMPLES = 20_000  # of more, a sample tells the lengths well enough for a plan


@command(FinetuneOptions, keeps_data=True)
def finetune(options: FinetuneOptions) -> TrainingResult:
    (result,) = run_placed(Finetuning.result, options)
    return result


class Finetuning(TrainingRun):
    options: FinetuneOptions
    spec: type[SupervisedTask]
    source: StoredModel
    learns_from_labels = True
    examples_noun = "texts"
    versions = 1  # of each text among the examples; a pass over its altered copies stands for as many epochs
    _usual_length: int  # of a sequence, in tokens
    _extremes: Extremes | None = None
    _errors: OutputFile | None = None  # on the leader alone

    def __init__(self, options: FinetuneOptions, placement: Placement):
        spec = self.spec = cast(type[SupervisedTask], task_named(options.task, "finetune"))
        super().__init__(options, placement)
        check_flags(spec.kinds(), options, "finetune")
        self.data, self.dev_data = as_names(options.data), str(options.dev) if options.dev else None
        placement.check_shared(*self.data, self.dev_data)
        self.reading, self._split_seed, self._seeds = options.reading, options.seed, as_tuple(options.seeds)
        self.reading = replace(self.reading, edition=placement.ranks.from_leader(self._edition_of_reading))
        problem = self.problem = self.read_data()
        self.options = options = replace(options, seed=self._seeds[0]) if self._seeds else options
        self._example_count = len(self.train.records)  # which a fold does not change
        self.has_pairs = any(record.text_pair for record in self.train.records)
        if options.symmetric and not self.has_pairs:
            raise InputError("--symmetric is for pairs of texts. Name the second with --pair-column.", self.data[0])
        check_flags([spec.kind_for(problem)], options, "finetune")

        self.source = self.starting_model()
        self.origin, self.context, base = self.source.folder, self.source.context, self.source.config
        two_texts = self.has_pairs or spec.reads_two_texts
        self.recipe = finetuning_recipe(options.recipe, base.causal, base.width, two_texts, spec.batch, options.freeze)
        self.max_length = self.source.sequence_length(options.max_length, spec.usual_length or self.recipe.max_length)
        self.prepare(problem)

        paths = [path for path in (*self.train.paths, *self.dev.paths) if path.is_file()]
        self.inputs = {str(path.absolute()): file_hash(path) for path in paths}
        self.contents = {
            "the training data": content_hash(self.train),
            "the dev data": content_hash(self.dev),
            "the tokenizer": self.tokenizer.fingerprint,
            "the starting model": self.source.weights_hash,
        }

    def _edition_of_reading(self) -> int:
        """That of the run which is resumed, if any."""
        data = self.stored_data(self.data, None)["data"]
        runs = runs_with_flags(self.options, identity_of(self.task, self.options, {}), "model")
        own = (
            ReadOptions.of_run(run)
            for run in runs
            if "read_options" in run and (self.options.out or run["data"] == data)
        )
        return next(own, self.reading).edition

    def read_data(self) -> Problem:
        options, spec = self.options, self.spec
        shape = spec.kind_for("regression").shape if options.regression else spec.shape
        self.train, self.dev = training_splits(
            self.data, shape, self.reading, dev=self.dev_data, seed=options.seed, needs_dev=not options.folds
        )
        # The rarest label may have been held out, and the model must still have it.
        self._labelled = self.train.records + (self.dev.records if self.dev.held_out else [])
        return spec.problem_of(options, self._labelled)

    def starting_model(self) -> StoredModel:
        model = self.options.model or self.placement.ranks.from_leader(newest_pretrained_model)
        return StoredModel.open(model, self.options.tokenizer)

    def labels_and_settings(self, kind: type[SupervisedTask]) -> tuple[tuple[str, ...], TaskSettings]:
        options, train = self.options, self.train.records
        extremes = self._extremes = Extremes.of(train, options.extremes) if options.extremes else None
        settings = replace(kind.settings_for(train).with_options(options), extremes=extremes)
        return LOW_AND_HIGH if extremes else kind.labels_of(self._labelled), settings

    def stored_data(self, data: list[str], dev: str | None) -> dict[str, Any]:
        """From which `eval` finds the held-out data again."""
        names = list(map(lasting_name, data))
        return {
            "data": names if names[1:] else names[0],
            "dev": dev and lasting_name(dev),
            "read_options": asdict(self.reading),
        }

    def prepare(self, problem: Problem, plain: bool = False, may_fit_head: bool = True) -> None:
        options, kind, train = self.options, self.spec.kind_for(problem), self.train.records
        labels, settings = self.labels_and_settings(kind)
        is_usual = options.recipe == "fast" and not (self.has_pairs or options.from_scratch or options.freeze)
        may_fit_head &= is_usual and bool(kind.after_fit) and self.learns_from_labels
        self.adaptation = Adaptation(self.source, options, kind.head, labels, problem, plain, may_fit_head)
        self.tokenizer, config = self.adaptation.tokenizer, self.adaptation.config
        # Pretraining needs no dropout, but small labelled sets do.
        lacks_dropout = self.source.manifest is not None and config.dropout == 0
        dropout = self.recipe.dropout if options.dropout is None and lacks_dropout else options.dropout
        fitted = self._fitted = kind.after_fit if self.adaptation.fits_head else None
        self._is_few_shot = fitted is not None and self._example_count < fitted.few_examples
        self._config = config.with_dropout(0.0 if self._is_few_shot and options.dropout is None else dropout)

        settings = replace(settings, lm_weight=self.adaptation.lm_weight)
        self.supervised = kind(self.tokenizer, self.max_length, self._config, settings)
        self.supervised.adapt_to(train)
        self._config = self.supervised.config
        self.score_dev = self.supervised.checkpoint_scorer(self.dev.records) if self.dev.records else None
        self.examples = self._examples_of_data = self.supervised.training_examples(train)
        if self._is_few_shot:
            self.examples = [*self.examples, *self.supervised.adapt_to_few_examples()]
        self.supervised.report_cuts(self.examples_noun)

    def config(self, settings: dict[str, Any]) -> ModelConfig:
        return self._config

    def _measure_examples(self) -> tuple[int, int]:
        """The tokens of an epoch, and of a usual sequence."""
        count = len(self.examples)
        chosen = seeded(count).choice(count, min(count, _MEASURED_EXAMPLES), replace=False).tolist()
        lengths = [len(sequence) for at in chosen for sequence in parts_of(self.examples[at])]
        return sum(lengths) * count // len(chosen), sum(lengths) // len(lengths)

    def _estimated_seconds(self, steps: int, per_epoch: int, tokens: int) -> float:
        config, hardware = self._config, self.placement.hardware
        device, length = hardware.device.type, self._usual_length
        lm_share = 0.5 if self.spec.head == "lm" else float(self.adaptation.lm_weight > 0)
        rate = sizing.token_rate(config, length, lm_share, measure_flops(hardware), device)
        if not self.options.freeze:
            return sizing.estimated_seconds(config, steps, tokens // per_epoch, rate, device)
        # One forward pass is a third of a training pass. A BiLSTM costs about as much as one block.
        head_tokens = tokens // per_epoch // config.layers if config.bilstm_width else 0
        return tokens / rate / 3 + sizing.estimated_seconds(replace(config, layers=1), steps, head_tokens, rate, device)

    def _count(self, records: list[Record]) -> int:
        return len(records) if self._extremes is None else int(self._extremes.keeps(records).sum())

    def _length(self, batch: int, tokens: int) -> tuple[int, int]:
        """The steps of the run, and of an epoch of `tokens`."""
        options, per_epoch = self.options, Order(len(self.examples), batch, 0).steps_per_epoch
        if options.time:
            return math.ceil(float(options.time) / self._estimated_seconds(1, per_epoch, tokens)), per_epoch
        least_steps, least = (
            (fitted.steps, fitted.epochs) if (fitted := self._fitted) else (self.spec.least_steps, EPOCHS)
        )
        per_version = math.ceil(per_epoch / self.versions)
        passes = finetuning_epochs(
            options.recipe, per_version, least_steps, (least, self.spec.most_epochs), options.freeze
        )
        epochs = math.ceil(passes / self.versions)
        return self.steps_asked(per_epoch, tokens / per_epoch) or per_epoch * epochs, per_epoch

    def settle(self) -> dict[str, Any]:
        options, supervised = self.options, self.supervised
        tokens, self._usual_length = self._measure_examples()

        def length(batch: int) -> tuple[int, float]:
            steps, per_epoch = self._length(batch, tokens)
            return steps, tokens / per_epoch

        recipe = replace(self.recipe, batch=self._fitted.batch) if self._fitted else self.recipe
        recipe = self.sized_for_device(recipe, self._config.width, EPOCHS * tokens, length)
        steps, per_epoch = self._length(options.batch or recipe.batch, tokens)
        # Accuracy would pick the epoch that neglects the rare classes most.
        best = "macro_f1" if options.class_weights else supervised.main_metric
        is_fast = options.recipe == "fast"
        is_too_few = is_fast and self.dev.held_out and len(self.dev.records) < _FEWEST_TO_CHOOSE_BY
        keeps_last = bool(options.folds) or (is_too_few and not options.eval_every)
        evaluation = {"evaluate_every": options.eval_every or per_epoch, "best_metric": best, "keeps_last": keeps_last}
        labels = () if self._config.problem == "regression" else self._config.labels
        train, dev = (self._count(split.records) if split.records else 0 for split in (self.train, self.dev))
        held = f"in {options.folds} folds" if options.folds else f"with {dev:,} for dev"
        events.note(
            f"Training on {train:,} examples ({per_epoch:,} steps an epoch), {held}."
            + (f" Labels: {listed(labels)}." if labels else "")
        )
        untrained = {own.label for own in self.dev.records} - {own.label for own in self.train.records}
        if lost := [label for label in labels if label in untrained]:
            events.warn(f"Every example of {listed(lost)} is held out. --folds trains on all of them.")
        seen_before = [] if options.from_scratch else self.source.settings.get("trained_on", [])
        seconds = float(options.time or self._estimated_seconds(steps, per_epoch, tokens))
        # K folds each train on (K - 1) / K of the data, and the saved model on all of it.
        trainings = options.folds + bool(options.time) if options.folds else len(self._seeds) or 1
        return {
            "model": self.source.name,
            "from_scratch": options.from_scratch,
            "freeze": options.freeze,
            "head": options.head,
            "fitted_head": self.adaptation.fits_head,
            "frozen_layers": self._config.block_count // 2 if self._is_few_shot else 0,
            **self.stored_data(self.data, self.dev_data),
            "trained_on": [*seen_before, *(known for known in map(path_identity, self.train.paths) if known)],
            "split_seed": self._split_seed,
            **({"folds": options.folds} if options.folds else {}),
            "calibrates": is_fast,
            "task_settings": supervised.settings.stored(),
            "pairs": self.has_pairs,
            "max_length": self.max_length,
            "context": max(self.context, self.max_length),
            "dropout": self._config.dropout,
            "plan": self.plan(recipe, self._config, None if options.time else steps, **evaluation),
            "estimated_seconds": round(trainings * seconds),
        }

    def _with_features(self, network: Network, run: BatchRunner, settings: dict[str, Any]) -> BatchRunner:
        """Run the frozen transformer over the training data now, and over dev when that is first scored."""
        hardware = self.placement.hardware
        network.place(hardware.device, hardware.dtype, settings["hardware"]["attention"])
        features = FeatureCache(cache_folder(), network.config.width, self.placement.ranks.count)
        self.supervised.features = features
        features.add(sequences_of(self.examples), run)
        return features.filling(run)

    def fit_head(self, network: Network, examples: Sequence[Example], settings: dict[str, Any]) -> None:
        """The embeddings then stay as they are: their update is up to a third of a step, and gains nothing."""
        hardware, transformer = self.placement.hardware, network.transformer
        network.place(hardware.device, hardware.dtype, settings["hardware"]["attention"])
        self.supervised.fit_head(network, examples, Runner(network, self.placement.ranks))
        for part in (transformer.embeddings, *transformer.blocks[: settings["frozen_layers"]]):
            part.requires_grad_(False)

    def job(self, settings: dict[str, Any]) -> TrainingJob:
        if "task_settings" not in settings:  # an unfinished run of an earlier version ends as it began
            self.prepare("single_label_classification", plain=True, may_fit_head=False)
        elif self.adaptation.fits_head and not settings.get("fitted_head"):
            self.prepare(self.problem, may_fit_head=False)
        network = self.adaptation.network(self._config)
        self.supervised.prepare_head(network, self.adaptation.head_is_new)
        order = Order(len(self.examples), settings["plan"]["batch"], self.options.seed)
        run: BatchRunner = Runner(network, self.placement.ranks)
        if self.adaptation.fits_head and not self.options.dry_run:
            self.fit_head(network, self._examples_of_data, settings)
            self.adaptation.keep_shared_rows(network, fitted=True)
        if self.options.freeze and not self.options.dry_run:
            run = self._with_features(network, run, settings)
        self._run, best = run, settings["plan"]["best_metric"]

        def evaluate(at_end: bool) -> dict[str, Any]:
            metrics = self.score_dev(run).metrics if self.score_dev else {}
            # A correlation is undefined while every value is the same.
            return metrics | ({best: metrics[best] or 0.0} if best in metrics else {})

        return TrainingJob(
            network,
            self.supervised,
            examples_at=lambda step: share_of_rank(
                [self.examples[at] for at in order.within_epoch(step)], self.placement.ranks
            ),
            evaluate=evaluate,
            write_model=lambda folder: write_model(folder, network, self.tokenizer, settings["context"]),
            any_examples=self.examples,
        )

    def _open_errors_file(self) -> None:
        if self.options.errors:
            data = (file for path in (*self.train.paths, *self.dev.paths) for file in data_paths(path))
            read = [*map(Path, self.inputs), *data, *model_files(self.source.folder)]
            self._errors = OutputFile(self.options.errors, self.options.overwrite, read, "--errors")

    def before_training(self, settings: dict[str, Any]) -> None:
        ranks, self._settings = self.placement.ranks, settings
        if "folds" in settings and "cross_validation" not in settings:
            ranks.from_leader(self._open_errors_file)
            found, mistakes = cross_validate(self, settings)
            ranks.from_leader(lambda: write_mistakes(self._errors, mistakes) if self._errors else None)
            self.remember(settings, cross_validation=found)
        for seed in self._seeds[1 + len(settings.get("other_seeds", [])) :]:
            scores = scores_of_seed(self, settings, seed)
            self.remember(settings, other_seeds=[*settings.get("other_seeds", []), scores])

    def calibrate(self, loop: TrainingLoop, settings: dict[str, Any]) -> Calibration | None:
        """Scale the head to its answers on dev, or to those of the folds, and give the run their scores."""
        if found := settings.get("cross_validation"):
            fold_into_head(loop.network, found["calibration"])
            loop.state.kept_metrics = found["metrics"]
            return found["calibration"]
        if self.supervised.is_slow_to_score:
            with events.only_progress():  # its cuts have been reported
                score = self.supervised.scorer(self.dev.records, "the training data's")
            loop.state.kept_metrics = score(Runner(loop.network, self.placement.ranks, "Scoring")).metrics
        if not (settings.get("calibrates") and self.supervised.is_calibrated):
            return None
        with events.only_progress():
            (answers := HeldOutAnswers(self.supervised)).add(self.dev.records, self._run)
            fold_into_head(loop.network, calibration := answers.graded(calibrates=True)[0])
            loop.state.kept_metrics = loop.job.evaluate(True)  # anew, to equal `eval`'s to the last digit
        return calibration

    def after_training(self, loop: TrainingLoop, settings: dict[str, Any]) -> None:
        if calibration := self.calibrate(loop, settings):
            tuned = settings["task_settings"] | {"thresholds": calibration["thresholds"]}
            self.remember(settings, task_settings=tuned, calibration_factor=calibration["factor"])
        self._metrics = loop.state.kept_metrics

    def more_results(self, network: Network) -> dict[str, Any]:
        if found := self._settings.get("cross_validation"):
            return {"folds": self._settings["folds"], "intervals": found["intervals"]}
        scores = [self._metrics, *self._settings.get("other_seeds", [])]
        return over_seeds(dict(zip(self._seeds, scores, strict=True))) if self._seeds else {}
