"""`lmcli predict`: one answer for each record, as the records come. And `lmcli.load`."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from lmcli import events
from lmcli.data.corpora.documents import documents_in
from lmcli.data.corpora.files import RECORD_RULE, open_corpus_files
from lmcli.data.files.names import is_pipe, source_name
from lmcli.data.readers import stream_records
from lmcli.data.records import CorpusOptions, Record
from lmcli.errors import InputError
from lmcli.inference.loaded import Model, with_lists
from lmcli.inference.streaming import arrived_chunks
from lmcli.model.files.stored import StoredModel
from lmcli.model.placement import Placement
from lmcli.options.fields import as_tuple
from lmcli.options.inference import EvalOptions, LoadOptions, PredictOptions
from lmcli.stages.api import command
from lmcli.stages.inputs import newest_model
from lmcli.stages.on_ranks import run_placed
from lmcli.store.workspace import cache_folder

Output = dict[str, Any]


class Answered(NamedTuple):
    """An answer with what it takes to show it, or to write it as CoNLL."""

    output: Output  # what `predict` yields
    task: str  # or the one whose view it takes
    seen: dict[str, Any]  # text, text_pair, question and choices, as the task read them
    words: list[tuple[int, int]] | None = None  # where the task tags words, in characters of that text
    tags: list[str] | None = None  # of those words, where the input has them


def loaded_model(options: LoadOptions | PredictOptions | EvalOptions, placement: Placement) -> Model:
    name = options.model or placement.ranks.from_leader(newest_model)
    return Model(StoredModel.open(name, options.tokenizer), options, placement)


@command(LoadOptions)
def load(options: LoadOptions) -> Model:
    model = loaded_model(options, Placement.alone(options))
    model.predictor  # noqa: B018 (what is wrong with the options shows now, and not at the first call)
    return model


@command(PredictOptions)
def predict(options: PredictOptions) -> Iterator[Output]:
    """Yield each record of `input` (stdin if neither it nor `text` is given) with its answer added."""
    for output in run_placed(_outputs, options):
        with_lists(output[options.output_key])
        yield output


@command(PredictOptions)
def answer_records(options: PredictOptions) -> Iterator[Answered]:
    return map(Answered._make, run_placed(_in_context, options))  # from other ranks, they come as lists


@command(PredictOptions)
def predict_arrays(options: PredictOptions) -> Iterator[Output]:
    return run_placed(_outputs, options)


def _outputs(options: PredictOptions, placement: Placement) -> Iterator[Output]:
    """With each embedding as an array."""
    return (output for output, _ in _answered(loaded_model(options, placement), options, placement))


def _in_context(options: PredictOptions, placement: Placement) -> Iterator[Answered]:
    model = loaded_model(options, placement)
    for output, record in _answered(model, options, placement):
        seen = {name: getattr(record, name) for name in ("text_pair", "question", "choices")}
        prediction = with_lists(output[options.output_key])
        tagged = prediction and model.predictor.tagged_words(record, prediction, options.reading)
        text, *words_and_tags = tagged or [record.whole_text]
        yield Answered._make((output, model.spec.view, seen | {"text": text}, *(words_and_tags or (None, None))))


def _typed_records(options: PredictOptions, pairs: bool) -> Iterator[Record]:
    texts, seconds, questions = map(as_tuple, (options.text, options.text_pair, options.question))
    if len(questions) == 1:
        questions *= len(texts)
    elif questions and len(texts) == 1:
        texts, seconds = texts * len(questions), seconds * len(questions)
    for number, (text, second, question) in enumerate(zip_longest(texts, seconds, questions), 1):
        choices, second = list(as_tuple(options.choice)) or None, second or None
        fields = {"question": question, "context" if question else "text": text, "text_pair": second}
        fields = {name: value for name, value in (fields | {"choices": choices}).items() if value is not None}
        record = Record(fields, "--text", number, text, second, question=question, choices=choices)
        if pairs and text.strip() and not second:
            record.error = InputError("this task reads two texts. Give the second with --text-pair.")
        yield record


def _documents(input: str, options: PredictOptions) -> Iterator[Record]:
    """Of a file, a pipe or a folder, cut as a corpus is. A table's records stay as they are."""
    given = options.reading
    reading = CorpusOptions(
        given.input_format,
        given.encoding,
        given.text_columns,
        options.documents,
        given.sheet,
        separator=given.separator,
    )
    for file in open_corpus_files([input], reading, cache_folder(), keep_errors=options.on_error == "keep")[0]:
        if file.rule == RECORD_RULE:
            yield from file.records()
            continue
        source = source_name(file.path)
        for number, text in enumerate(documents_in(file.lines(), file.rule), 1):
            yield Record({"source": source, "text": text}, source, number, text)


def _answered(model: Model, options: PredictOptions, placement: Placement) -> Iterator[tuple[Output, Record]]:
    key, input, pairs = options.output_key, str(options.input or "-"), bool(model.predictor.takes_pairs)
    if options.text is None:
        keep_errors = options.on_error == "keep"
        if options.documents is None:
            records = stream_records(
                input, options.reading, pairs=pairs, keep_errors=keep_errors, shape=model.input_shape
            )
        elif pairs:
            raise InputError("this task reads two texts, and a document is one. Leave out --documents.")
        else:
            records = _documents(input, options)
        records = map(model.asked, records) if options.question or options.choice else records
    else:
        records = _typed_records(options, pairs)
    is_live, failures = options.text is None and is_pipe(input), 0
    for record, prediction, error in model.answers(arrived_chunks(records, placement.ranks.count, is_live)):
        if key in record.fields:
            raise InputError(
                f"already has a field '{key}'. Put the answer elsewhere with --output-key.", record.source, record.line
            )
        failure = {} if error is None else {"error": str(error)}
        yield model.predictor.echo(record) | {key: prediction} | failure, record
        failures += error is not None
    if failures:
        events.warn(f"{failures:,} records could not be answered; each has an 'error' field.")
