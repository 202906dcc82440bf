"""`lmcli pretrain`: train a language model on a corpus, from nothing or onward from another model."""

import math
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from lmcli import events
from lmcli.data.files.names import lasting_name
from lmcli.data.order import Order, seeded
from lmcli.data.records import CorpusOptions
from lmcli.data.shards import Shards
from lmcli.data.shards.stream import TokenStream
from lmcli.data.tokenizer import Tokenizer
from lmcli.data.tokenizer.extension import Extension
from lmcli.errors import InputError
from lmcli.inference.runner import Runner
from lmcli.kernels.linear import has_quick_bf16
from lmcli.kernels.loss.sampled import CandidateSampler
from lmcli.model.architectures import SIZES, template_style
from lmcli.model.config import ModelConfig
from lmcli.model.files.stored import StoredModel, write_model
from lmcli.model.init.head_start import can_have_head_start, give_head_start
from lmcli.model.init.weights import add_tokens, new_network, set_output_bias, with_new_heads
from lmcli.model.network import Network
from lmcli.model.placement import Placement
from lmcli.options.fields import as_names
from lmcli.options.training import PretrainOptions
from lmcli.results import TrainingResult
from lmcli.runtime.device import measure_flops
from lmcli.scaling.drafts import pretraining_config
from lmcli.scaling.laws import CHINCHILLA, CPU_TIME_RULE
from lmcli.scaling.shapes import AUTOMATIC_SHAPES, Shape, choose_shape
from lmcli.stages.api import command
from lmcli.stages.on_ranks import run_placed
from lmcli.stages.train.new_words import words_to_add
from lmcli.stages.train.pretrain_inputs import corpus_or_origins, open_texts, pretraining_tokenizer, sweep_around
from lmcli.stages.train.resuming import identity_of, runs_with_flags
from lmcli.stages.train.training_run import TrainingRun
from lmcli.store.workspace import cache_folder
from lmcli.tasks.base import Example
from lmcli.tasks.objectives import OBJECTIVES
from lmcli.tasks.pretraining.common.base import PretrainingTask
from lmcli.tasks.pretraining.common.corpus import shared_shards
from lmcli.tasks.pretraining.common.masking import EVALUATION_MASK_RATE, MaskSettings, unigram_log_probs
from lmcli.tasks.registry import task_named
from lmcli.training.loop import Saving, TrainingJob, TrainingLoop
from lmcli.training.planning import sizing
from lmcli.training.planning.recipes import Recipe, continuing_recipe, pretraining_recipe, tuned_for_cpu

# Evaluations before the last look at a few batches, so that together they take about 2% of a short run.
_MOST_BATCHES_PER_GLANCE = 8
_STEPS_PER_GLANCED_BATCH = 150
_HEAD_START_TOKENS, _CPU_HEAD_START_TOKENS = 2_000_000, 12_000_000
_MOST_STEP_TOKENS = 2**27  # a step's sequences are all made before it starts, and these take gigabytes
_LONGEST_CONTEXT = 2**20
_WATCHED_METRICS = ("loss", "mask_loss", "nsp_loss", "nsp_accuracy")


@command(PretrainOptions, keeps_data=True)
def pretrain(options: PretrainOptions) -> TrainingResult:
    (result,) = run_placed(_Pretraining.result, options)
    return result


class _Pretraining(TrainingRun):
    options: PretrainOptions
    spec: type[PretrainingTask]
    counts: np.ndarray

    def __init__(self, options: PretrainOptions, placement: Placement):
        objective, sources = options.objective, as_names(options.corpus)
        self.spec, self.facts = cast(type[PretrainingTask], task_named(objective, "eval")), OBJECTIVES[objective]
        super().__init__(options, placement)
        self._new_tokens: dict[int, list[int]] = {}  # and the pieces that each had
        self.heads, self.arch = self.facts.heads, options.arch or self.facts.architectures[options.recipe]
        self.source = None if options.model is None else StoredModel.open(options.model, options.tokenizer)
        if self.source is None:
            folder = Path(placement.ranks.from_leader(lambda: str(pretraining_tokenizer(options.tokenizer, sources))))
            plain = Tokenizer.load(folder)
            self.vocab_size = plain.vocab_size
            smallest = pretraining_config(objective, self._shape(AUTOMATIC_SHAPES[0]), self.vocab_size, 2)
            self.tokenizer = plain.with_template(template_style(smallest))
        else:
            folder, self.tokenizer, self.trained = (self.source.folder, self.source.tokenizer, self.source.network)
            self.vocab_size = self.trained.config.vocab_size
            if self.trained.config.kind not in self.spec.model_kinds:
                lack = self.spec.lack(self.trained.config)
                raise InputError(f"cannot be trained for {objective}: the model {lack}.", self.source.name)
            if "nsp" in self.heads and self.trained.config.family != "bert":
                raise InputError("has no next-sentence head: only BERT does. Use `pretrain mlm`.", self.source.name)
        self.origin = folder
        self._open_corpus(sources, folder)

    def _add_words(self, asked: str, sources: list[str], reading: CorpusOptions) -> list[str]:
        old, cache = self.tokenizer, cache_folder(self.options.cache_dir)
        words, sources = self.placement.ranks.from_leader(lambda: words_to_add(asked, old, sources, reading, cache))
        if words:
            extension = Extension(old)
            self.tokenizer = extension.with_words(words)
            self._new_tokens = dict(enumerate(map(extension.pieces, words), old.vocab_size))
            self.vocab_size = max(self.vocab_size, self.tokenizer.vocab_size)
        return sources

    def _open_corpus(self, sources: list[str], origin: Path) -> None:
        options, ranks = self.options, self.placement.ranks
        sources, reading = corpus_or_origins(sources, options.corpus_reading, origin)
        if options.add_tokens is not None:
            sources = self._add_words(str(options.add_tokens), sources, reading)
        known = identity_of(self.task, options, {"the tokenizer": self.tokenizer.fingerprint})
        earlier = ranks.from_leader(lambda: runs_with_flags(options, known, "model") or sweep_around(options.out))
        if self.source and self.source.settings.get("corpus") == list(map(lasting_name, sources)):
            earlier = [*earlier, self.source.settings]  # so that what it has learned is not now held out

        def open_shards(names: list[str], reading: CorpusOptions) -> Shards:
            return shared_shards(names, self.tokenizer, reading, options.cache_dir, self.task, ranks)

        texts = open_texts(open_shards, sources, as_names(options.dev), reading, earlier)
        self.reading, self.shards, self.dev = texts
        self.train, self.held_out = (self.shards.stream(), self.dev.stream()) if self.dev else self.shards.split()
        self.counts = self.train.unigram_counts(self.vocab_size)
        self.inputs = self.shards.hashes | (self.dev.hashes if self.dev else {})
        self.contents = {
            "the tokenizer": self.tokenizer.fingerprint,
            **texts.contents,
            "the starting model": self.source.weights_hash if self.source else None,
        }

    def _shape(self, size: Shape) -> dict[str, Any]:
        (layers, width), options = size, self.options
        shape = {"layers": options.layers or layers, "width": options.width or width, "attention_heads": options.heads}
        return {"arch": self.arch, **shape}

    def config(self, settings: dict[str, Any]) -> ModelConfig:
        if self.source is None:
            shape, length = settings["shape"], settings["max_length"]
            return pretraining_config(self.task, shape, self.vocab_size, length, settings["dropout"])
        config = replace(self.trained.config, heads=self.heads, labels=(), vocab_size=self.vocab_size)
        return config.with_dropout(settings["dropout"])

    @cached_property
    def _is_tuned_for_cpu(self) -> bool:
        if self.source or self.options.recipe != "fast":
            return False
        sweeps = sweep_around(self.options.out)
        return sweeps[0].get("tuned_for_cpu", False) if sweeps else self.placement.hardware.device.type == "cpu"

    def _draft(self, size: Shape) -> tuple[Recipe, dict[str, Any]]:
        """The settings that follow from a size, which a model that is trained onward ignores."""
        options = self.options
        if self.source is None:
            shape = self._shape(size)
            recipe = pretraining_recipe(options.recipe, self.facts.causal, shape["width"], self.arch, options.optimizer)
            if (length := options.max_length or recipe.max_length) > _LONGEST_CONTEXT:
                raise InputError(
                    f"--max-length {length} is more than a model can hold. Take at most {_LONGEST_CONTEXT}."
                )
            dropout = recipe.dropout if options.dropout is None else options.dropout
            draft = {"shape": shape, "max_length": length, "context": length, "dropout": dropout}
            if self._is_tuned_for_cpu:
                config = self.config(draft)
                # A compiled step has one shape, and takes the whole softmax.
                draft["candidates"] = None if options.compile == "on" else sizing.candidate_count(config)
                draft["head_start_tokens"] = _CPU_HEAD_START_TOKENS
                if can_have_head_start(config) and options.optimizer != "adamw":
                    recipe = tuned_for_cpu(recipe, config.causal)
        else:
            config = self.trained.config
            recipe, context = continuing_recipe(options.recipe, config.width), self.source.context
            length = self.source.sequence_length(options.max_length, recipe.max_length)
            draft = {"max_length": length, "context": max(length, context), "dropout": options.dropout}
        return recipe, draft | {"mask_rate": options.mask_rate or recipe.mask_rate, "whole_word": options.whole_word}

    @cached_property
    def _flops(self) -> float:
        return measure_flops(self.placement.hardware)

    def _task(self, settings: dict[str, Any], mask_rate: float) -> PretrainingTask:
        masking = MaskSettings(self.counts, mask_rate, settings["whole_word"])
        return self.spec.of(self.tokenizer, settings["max_length"], masking)

    def _length(self, draft: dict[str, Any], batch: int) -> tuple[int, int, float]:
        """Steps, tokens a step and seconds of a run: as asked, or else as the corpus deserves."""
        options, config, device = self.options, self.config(draft), self.placement.hardware.device.type
        task = self._task(draft, draft["mask_rate"])
        length = min(task.room(), len(self.train))
        if (per_step := batch * length) > _MOST_STEP_TOKENS:
            most = _MOST_STEP_TOKENS // length
            raise InputError(f"--batch {batch} is more than a step can hold. Take at most {most} of these sequences.")
        step_seconds = sizing.step_seconds(
            config, draft["max_length"], draft["mask_rate"], draft.get("candidates"), per_step, self._flops, device
        )
        if options.time is not None:
            return math.ceil(float(options.time) / step_seconds), per_step, float(options.time)
        tokens = sizing.automatic_tokens(self._useful_tokens, per_step / step_seconds, device)
        steps = self.steps_asked(task.window_count(self.train) / batch, per_step) or math.ceil(tokens / per_step)
        return steps, per_step, steps * step_seconds

    @property
    def _useful_tokens(self) -> int:
        return len(self.train) * (1 if self.source else self.facts.useful_passes)

    def _sized(self, size: Shape) -> tuple[Recipe, dict[str, Any], tuple[int, int, float]]:
        recipe, draft = self._draft(size)
        width = self.config(draft).width
        recipe = self.sized_for_device(recipe, width, self._useful_tokens, lambda batch: self._length(draft, batch)[:2])
        return recipe, draft, self._length(draft, self.options.batch or recipe.batch)

    def _size(self) -> Shape:
        options = self.options
        if options.size or self.source or options.layers or options.width or options.heads:
            return Shape(*SIZES[options.size or "mini"])
        is_bound_by_time = not (options.steps or options.epochs or options.tokens)
        return choose_shape(
            CPU_TIME_RULE if self._is_tuned_for_cpu and is_bound_by_time else CHINCHILLA,
            AUTOMATIC_SHAPES,
            lambda size: self.config(self._draft(size)[1]),
            lambda size: math.prod(self._sized(size)[2][:2]),
        )

    def settle(self) -> dict[str, Any]:
        recipe, draft, (steps, _, seconds) = self._sized(self._size())
        task = self._task(draft, draft["mask_rate"])
        task.check(self.train)
        if self.dev is not None:
            task.check(self.dev.stream())
        held_out = f"{len(self.held_out):,} more are held out" if self.held_out else "too few to hold any out"
        events.note(f"Training on {len(self.train):,} tokens; {held_out}.")
        if self._is_tuned_for_cpu and self.options.precision == "auto" and has_quick_bf16():
            events.note("This processor multiplies in bf16 itself, so --precision bf16 should train faster.")
        plan = self.plan(
            recipe, self.config(draft), None if self.options.time else steps, evaluate_every=self.options.eval_every
        )
        return {
            "model": self.source and self.source.name,
            "corpus": self.shards.sources,
            "corpus_options": asdict(self.reading),
            "corpus_tokens": len(self.train),
            "dev": self.dev and self.dev.sources,
            **draft,
            "plan": plan,
            "estimated_steps": steps,
            "estimated_seconds": round(seconds),
        }

    def _network(self, settings: dict[str, Any]) -> Network:
        options, config = self.options, self.config(settings)
        if self.source is None:
            network = new_network(config, options.recipe, options.seed)
        else:
            network = with_new_heads(self.trained, config, options.seed)
            if self._new_tokens:
                add_tokens(network, self._new_tokens)
            if lacking := [head for head in self.heads if head not in self.trained.config.heads]:
                events.warn(f"{self.source.name} has no trained {' or '.join(lacking)} head, so a new one is made.")
        has_new_output = self.source is None or "lm" not in self.trained.config.heads
        if has_new_output and options.recipe == "fast" and not config.causal:
            set_output_bias(network, unigram_log_probs(self.counts))
        if self.source is None and options.recipe == "fast" and can_have_head_start(config):
            self._give_head_start(network, settings.get("head_start_tokens", _HEAD_START_TOKENS))
        return network

    def _give_head_start(self, network: Network, tokens: int) -> None:
        """The leader's, since ranks on other processors would round it otherwise and never agree again."""
        ranks = self.placement.ranks
        if ranks.is_leader:
            sample = self.train.spread_sample(tokens)
            give_head_start(network, sample, unigram_log_probs(self.counts), self.options.seed)
        for weight in network.parameters():
            ranks.broadcast(weight.data)

    def _usable_held_out(self, judge: PretrainingTask) -> TokenStream | None:
        try:
            if self.held_out is not None:
                judge.check(self.held_out)
        except InputError as error:
            events.warn(f"The held-out share cannot be scored, so give --dev FILE for that: {error}")
            return None
        return self.held_out

    def loop(self, settings: dict[str, Any], saving: Saving) -> TrainingLoop:
        """A model that is trained onward is scored first, on the same text as at the end."""
        loop = super().loop(settings, saving)
        if self.source and not loop.state.step and "starting_metrics" not in settings:
            metrics = loop.job.evaluate(True)
            self.remember(settings, starting_metrics=metrics)
            if metrics:
                events.note(f"Before training, the held-out loss is {metrics['loss']:.4f}.")
        self._starting_metrics = settings.get("starting_metrics")
        return loop

    def more_results(self, network: Network) -> dict[str, Any]:
        return {"starting_metrics": self._starting_metrics} if self._starting_metrics else {}

    def job(self, settings: dict[str, Any]) -> TrainingJob:
        network = self._network(settings)
        task, judge = self._task(settings, settings["mask_rate"]), self._task(settings, EVALUATION_MASK_RATE)
        order = Order(task.window_count(self.train), settings["plan"]["batch"], self.options.seed)
        held_out, unigram = self._usable_held_out(judge), unigram_log_probs(self.counts)
        glanced = min(_MOST_BATCHES_PER_GLANCE, 1 + settings.get("estimated_steps", 10**9) // _STEPS_PER_GLANCED_BATCH)
        sampler = CandidateSampler(self.counts, settings["candidates"]) if settings.get("candidates") else None

        def examples_at(step: int) -> list[Example]:
            windows = order.across_epochs(step, self.placement.ranks.index, self.placement.ranks.count)
            examples = [example for window in windows for example in task.examples(self.train, order.seed, *window)]
            candidates = sampler.draw(seeded(order.seed, step)) if sampler else None
            return [replace(example, candidates=candidates) for example in examples] if candidates else examples

        def evaluate(at_end: bool) -> dict[str, Any]:
            if held_out is None:
                return {}
            every = 1 if at_end else max(1, judge.window_count(held_out) // (glanced * order.batch))
            report = judge.evaluate(held_out, Runner(network, self.placement.ranks), unigram, every)
            metrics = {name: value for name, value in report.metrics.items() if at_end or name in _WATCHED_METRICS}
            return metrics | {f"baseline_{name}": value for name, value in report.baseline.items()}

        def write(folder: Path) -> None:
            write_model(folder, network, self.tokenizer, settings["context"], self.counts)

        in_order = (own for window in range(order.count) for own in task.examples(self.train, order.seed, 0, window))
        return TrainingJob(network, task, examples_at, evaluate, write, in_order)
