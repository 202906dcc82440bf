"""`lmcli eval`: score a model on labelled data or on a text."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lmcli import events
from lmcli.data.corpus import CorpusOptions
from lmcli.data.readers import NoLabelsError, stream_records
from lmcli.data.records import ReadOptions, Shape
from lmcli.data.splits import Split, evaluation_split, split_files, training_splits
from lmcli.data.stream import TokenStream
from lmcli.errors import InputError
from lmcli.inference.runner import Runner
from lmcli.model.config import ModelConfig
from lmcli.stages.corpora import pretraining_task, shared_shards
from lmcli.stages.finetune import SUPERVISED_TASKS, content_hash
from lmcli.stages.inputs import ModelSource, newest_model, open_model_source
from lmcli.stages.models import choose_task, load_model, read_unigram_counts, running_length
from lmcli.stages.options import EvalOptions
from lmcli.stages.placement import Placement, run_placed
from lmcli.tasks.base import Report
from lmcli.tasks.lambada import LastWord
from lmcli.tasks.masking import EVALUATION_MASK_RATE, unigram_log_probs
from lmcli.tasks.ner import EntityRecognition

_NAME_DATA = "Name the data: `lmcli eval DATA`."


def evaluate(data: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """Score on `data`, or on the model's own held-out data. The keywords are the fields of `EvalOptions`."""
    given = EvalOptions(**options)
    (result,) = run_placed("evaluate", [data], given, lambda placement: _evaluate(data, given, placement))
    return result


def _evaluate(data: str | Path | None, options: EvalOptions, placement: Placement) -> Iterator[dict[str, Any]]:
    source = open_model_source(options.model or placement.ranks.from_leader(newest_model), options.tokenizer)
    network = load_model(source)
    task = choose_task(options.task, source, network.config, ("nsp", "lambada"))
    if options.stride is not None and task != "clm":
        raise InputError(f"--stride belongs to clm, and the task here is {task}.")
    placement.check_shared(data)
    max_length = running_length(options.max_length, task, source, network.config)
    runner = Runner(placement.place(network), placement.ranks, "Scoring")
    scoring = _Scoring(task, data, options, source, network.config, max_length, runner)
    if task in SUPERVISED_TASKS:
        split, report = scoring.labelled()
    else:
        split, report = scoring.passages() if task == "lambada" else scoring.text()
    yield {"task": task, "split": split, **{key: value for key, value in asdict(report).items() if value != {}}}


@dataclass
class _Scoring:
    task: str
    data: str | Path | None
    options: EvalOptions
    source: ModelSource
    config: ModelConfig
    max_length: int
    runner: Runner

    def _reading(self) -> ReadOptions:
        options = self.options
        return ReadOptions(
            options.input_format, options.encoding, options.text_columns, options.pair_column, options.label_column
        )

    def _own(self, key: str) -> Any:
        if key not in self.source.settings:
            raise InputError(f"has no held-out data of its own for {self.task}. {_NAME_DATA}", self.source.name)
        return self.source.settings[key]

    def _check_unchanged(self, role: str, content: str) -> None:
        if self.source.settings["identity"][role] != content:
            raise InputError(
                f"{role} has changed since the model was trained, so what was held out is unknown. {_NAME_DATA}"
            )

    def _own_split(self, shape: Shape) -> Split:
        data, settings, asked = self._own("data"), self.source.settings, self.options.split
        stored = settings["read_options"]
        reading = ReadOptions(**stored | {"text_columns": tuple(stored["text_columns"])})
        events.note(f"Data: {data}, which the model was fine-tuned on.")
        if asked in (None, "test") and Path(data).is_dir() and split_files(Path(data), "test"):
            try:
                return evaluation_split(data, shape, reading, split="test")
            except NoLabelsError:
                if asked:
                    raise
                events.warn("Its test data has no labels to score against, so dev is used.")
        elif asked == "test":
            raise InputError(f"has no test split. {_NAME_DATA}", data)
        train, dev = training_splits(data, shape, reading, dev=settings["dev"], seed=settings["plan"]["seed"])
        if dev.held_out:
            self._check_unchanged("the dev data", content_hash(dev))
        return train if asked == "train" else dev

    def labelled(self) -> tuple[str, Report]:
        task = SUPERVISED_TASKS[self.task](self.source.tokenizer, self.max_length, self.config)
        if isinstance(task, EntityRecognition):
            task.decode = self.options.decode
        if self.data is None:
            split = self._own_split(task.shape)
        else:
            split = evaluation_split(self.data, task.shape, self._reading(), split=self.options.split)
        first, pairs = split.records[0], self.source.settings.get("pairs")
        if pairs is not None and pairs != bool(first.text_pair):
            wanted = (
                "pairs of texts. Name the second with --pair-column" if pairs else "single texts, and these are pairs"
            )
            raise InputError(f"the model was trained on {wanted}.", first.source)
        score = task.scorer(split.records, "the model's")
        task.report_cuts("texts")
        return split.name, score(self.runner)

    def passages(self) -> tuple[str, Report]:
        if self.data is None:
            raise InputError(f"lambada needs a file of passages. {_NAME_DATA}")
        records = [record for record in stream_records(self.data, self._reading()) if (record.text or "").strip()]
        if not records:
            raise InputError("holds no passage.", self.data)
        return "test", LastWord(self.source.tokenizer, self.max_length).evaluate(records, self.runner)

    def _stream(self) -> tuple[str, TokenStream, str]:
        """The split's name, its tokens, and what counted as a document."""
        options, settings = self.options, self.source.settings
        common = (options.cache_dir, self.task, self.runner.ranks)
        if self.data is not None:
            # Published perplexities read a file as one stream; our own models, as they read their corpus.
            as_published = self.task == "clm" and not settings.get("shape")
            documents = options.documents or ("file" if as_published else None)
            reading = CorpusOptions(options.input_format, options.encoding, options.text_columns, documents)
            shards = shared_shards([str(self.data)], self.source.tokenizer, reading, *common)
            return "test", shards.stream(), shards.documents_rule
        sources = settings.get("dev") or self._own("corpus")
        events.note(f"Data: the model's held-out text, from {', '.join(sources)}.")
        shards = shared_shards(sources, self.source.tokenizer, CorpusOptions(**self._own("corpus_options")), *common)
        if settings["dev"]:
            return "dev", shards.stream(), shards.documents_rule
        self._check_unchanged("the corpus", shards.fingerprint)
        if (held_out := shards.split()[1]) is None:
            raise InputError(f"was trained on a corpus too small to hold any out. {_NAME_DATA}", self.source.name)
        return "dev", held_out, shards.documents_rule

    def text(self) -> tuple[str, Report]:
        options = self.options
        split, stream, documents = self._stream()
        trained_counts = read_unigram_counts(self.source)
        counts = stream.unigram_counts(self.config.vocab_size) if trained_counts is None else trained_counts
        masking = (options.mask_rate or EVALUATION_MASK_RATE, options.whole_word)
        task = pretraining_task(self.task, self.source.tokenizer, self.max_length, counts, *masking, options.stride)
        task.check(stream)
        report = task.evaluate(stream, self.runner, None if trained_counts is None else unigram_log_probs(counts))
        report.protocol |= {"documents": documents, "document_count": stream.document_count}
        return split, report
