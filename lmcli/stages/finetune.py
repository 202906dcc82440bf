"""`lmcli finetune`: teach a pretrained model a task from labelled data, and keep its best epoch."""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from lmcli import events
from lmcli.data.order import Order
from lmcli.data.readers.labels import label_key
from lmcli.data.records import ReadOptions
from lmcli.data.splits import Split, training_splits
from lmcli.inference.runner import Runner
from lmcli.model.config import ModelConfig
from lmcli.model.initialisation import new_network, with_new_heads
from lmcli.model.network import Network
from lmcli.runtime.device import measure_flops
from lmcli.stages.inputs import newest_pretrained_model, open_model_source
from lmcli.stages.models import load_model, sequence_length, trained_context, write_model
from lmcli.stages.options import FinetuneOptions, FinetuneTask, check_choice
from lmcli.stages.placement import Placement, run_placed
from lmcli.stages.training_run import TrainingRun, weights_hash, with_dropout
from lmcli.store.manifest import file_hash
from lmcli.tasks.base import Example
from lmcli.tasks.classify import Classification
from lmcli.tasks.labels import listed
from lmcli.tasks.ner import EntityRecognition
from lmcli.tasks.supervised import SupervisedTask
from lmcli.training import sizing
from lmcli.training.loop import Job
from lmcli.training.recipes import finetuning_epochs, finetuning_recipe

SUPERVISED_TASKS: dict[str, type[SupervisedTask]] = {"classify": Classification, "ner": EntityRecognition}


def finetune(task: FinetuneTask, data: str | Path, **options: Any) -> dict[str, Any]:
    """Train `task` on `data`, and return the result line. The keywords are the fields of `FinetuneOptions`."""
    check_choice("the task", task, FinetuneTask)
    given = FinetuneOptions(**options)
    (result,) = run_placed("finetune", [task, data], given, lambda place: _Finetuning(task, data, given, place).run())
    return result


def content_hash(split: Split) -> str:
    """Of the records as read, so that it also covers a pipe, and the share that was held out."""
    digest = hashlib.sha256()
    for record in split.records:
        digest.update(ascii((record.text, record.text_pair, record.label, record.tokens, record.tags)).encode())
        digest.update(ascii([tuple(entity) for entity in record.entities or ()]).encode())
    return digest.hexdigest()


class _Finetuning(TrainingRun):
    options: FinetuneOptions

    def __init__(self, task: str, data: str | Path, options: FinetuneOptions, placement: Placement):
        super().__init__(task, options, placement)
        placement.check_shared(data, options.dev)
        kind, self.data = SUPERVISED_TASKS[task], data
        self.reading = ReadOptions(
            options.input_format, options.encoding, options.text_columns, options.pair_column, options.label_column
        )
        self.train, self.dev = training_splits(data, kind.shape, self.reading, dev=options.dev, seed=options.seed)
        labels = kind.labels_of(self.train.records + (self.dev.records if self.dev.held_out else []))

        model = options.model or placement.ranks.from_leader(newest_pretrained_model)
        self.source = open_model_source(model, options.tokenizer)
        self.trained = load_model(self.source)
        base = self.trained.config
        # A published decoder's template has nothing between the texts of a pair, and often no pad token.
        self.tokenizer = self.source.tokenizer.with_template("decoder") if base.causal else self.source.tokenizer
        self.context = trained_context(self.source, base)
        self.has_pairs = any(record.text_pair for record in self.train.records)
        self.recipe = finetuning_recipe(options.recipe, base.causal, base.width, self.has_pairs)
        self.max_length = sequence_length(options.max_length, min(self.context, self.recipe.max_length), base)
        # Pretraining needs no dropout, but small labelled sets do.
        lacks_dropout = self.source.manifest is not None and base.dropout == 0
        dropout = self.recipe.dropout if options.dropout is None and lacks_dropout else options.dropout
        self._config = with_dropout(replace(base, heads=(kind.head,), labels=labels), dropout)

        self.supervised = kind(self.tokenizer, self.max_length, self._config)
        self.score_dev = self.supervised.scorer(self.dev.records, "the training data's")
        self.examples = self.supervised.training_examples(self.train.records)
        self.supervised.report_cuts("texts")
        paths = [path for path in (*self.train.paths, *self.dev.paths) if path.is_file()]
        self.inputs = {str(path.absolute()): file_hash(path) for path in paths}
        self.contents = {
            "the training data": content_hash(self.train),
            "the dev data": content_hash(self.dev),
            "the tokenizer": self.tokenizer.fingerprint,
            "the starting model": weights_hash(self.source),
        }

    def config(self, settings: dict[str, Any]) -> ModelConfig:
        return self._config

    def settle(self) -> dict[str, Any]:
        options, hardware = self.options, self.placement.hardware
        per_epoch = Order(len(self.examples), options.batch or self.recipe.batch, options.seed).steps_per_epoch
        tokens = sum(map(len, self.examples))
        steps = self.steps_asked(per_epoch, tokens / per_epoch) or per_epoch * finetuning_epochs(
            options.recipe, per_epoch
        )
        device = hardware.device.type
        rate = sizing.token_rate(self._config, tokens // len(self.examples), 0, measure_flops(hardware), device)
        seconds = options.time or sizing.estimated_seconds(self._config, steps, tokens // per_epoch, rate, device)
        evaluation = {"evaluate_every": options.eval_every or per_epoch, "best_metric": self.supervised.main_metric}
        events.note(
            f"Training on {len(self.train.records):,} examples ({per_epoch:,} steps an epoch), with "
            f"{len(self.dev.records):,} for dev. Labels: {listed(self._config.labels)}."
        )
        return {
            "model": self.source.name,
            "from_scratch": options.from_scratch,
            "data": str(Path(self.data).absolute()),
            "dev": options.dev and str(Path(options.dev).absolute()),
            "read_options": asdict(self.reading),
            "pairs": self.has_pairs,
            "max_length": self.max_length,
            "context": max(self.context, self.max_length),
            "dropout": self._config.dropout,
            "plan": self.plan(self.recipe, self._config, None if options.time else steps, **evaluation),
            "estimated_seconds": round(float(seconds)),
        }

    @torch.no_grad()
    def _network(self) -> Network:
        options, config, base = self.options, self._config, self.trained.config
        if options.from_scratch:
            return new_network(config, options.recipe, options.seed)
        network = with_new_heads(self.trained, config, options.seed)
        known = [label_key(label) for label in base.labels]
        if config.heads[0] in base.heads and sorted(known) == sorted(label_key(label) for label in config.labels):
            order = [known.index(label_key(label)) for label in config.labels]
            for name, weight in network.classifier.named_parameters():
                weight.copy_(self.trained.classifier.get_parameter(name)[order])
            events.note("The model's head has the same labels, so it is trained onward.")
        elif base.labels:
            events.note(f"The model's head is for other labels ({listed(base.labels)}), so a new one is made.")
        return network

    def job(self, settings: dict[str, Any]) -> Job:
        network = self._network()
        order = Order(len(self.examples), settings["plan"]["batch"], self.options.seed)
        return Job(
            network,
            self.supervised,
            examples_at=lambda step: [self.examples[index] for index in order.within_epoch(step)],
            evaluate=lambda at_end: self.score_dev(Runner(network, self.placement.ranks)).metrics,
            write_model=lambda folder: write_model(folder, network, self.tokenizer, settings["context"]),
        )

    def shown_targets(self, example: Example) -> dict[str, Any]:
        labels = self._config.labels
        if self.task == "classify":
            return {"label": labels[example.label]}
        return {"rows": example.rows.tolist(), "targets": [labels[index] for index in example.targets]}
