"""`lmcli predict`: one answer for each record, as the records come."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from lmcli import events
from lmcli.data.readers import stream_records
from lmcli.data.records import ReadOptions, Record
from lmcli.errors import InputError
from lmcli.inference.runner import Runner
from lmcli.inference.streaming import answers, arrived_chunks, shared_chunks
from lmcli.model.config import ModelConfig
from lmcli.model.generation import Sampling
from lmcli.stages.inputs import ModelSource, newest_model, open_model_source
from lmcli.stages.models import choose_task, load_model, running_length
from lmcli.stages.options import PredictOptions
from lmcli.stages.placement import Placement, run_placed
from lmcli.tasks.base import Predictor, texts_of
from lmcli.tasks.classify import Classification
from lmcli.tasks.clm import Completion
from lmcli.tasks.embed import Embedding
from lmcli.tasks.mlm import FillMask
from lmcli.tasks.ner import EntityRecognition
from lmcli.tasks.nsp import IsNext
from lmcli.tasks.score import Likelihood

_MASK_CANDIDATES = 5


def predict(input: str | Path | None = None, **options: Any) -> Iterator[dict[str, Any]]:
    """Yield each record of `input` (stdin if neither it nor `text` is given) with its answer added.

    The keywords are the fields of `PredictOptions`.
    """
    given = PredictOptions(**options)
    if given.text is not None and input is not None:
        raise InputError("give either an input file or --text, not both.")
    if given.text_pair is not None and len(_listed(given.text_pair)) != len(_listed(given.text)):
        raise InputError("each --text needs one --text-pair.")
    return run_placed("predict", [input], given, lambda placement: _predict(input or "-", given, placement))


def _listed(texts: Sequence[str] | None) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts or ())


def _predictor(task: str, source: ModelSource, config: ModelConfig, options: PredictOptions) -> Predictor:
    tokenizer = source.tokenizer
    length = running_length(options.max_length, task, source, config)
    if options.top is not None and task not in ("classify", "mlm"):
        raise InputError(f"--top ranks the candidates of classify and mlm, and the task here is {task}.")
    if task == "classify":
        classifier = Classification(tokenizer, length, config)
        classifier.top, classifier.takes_pairs = options.top, source.settings.get("pairs")
        return classifier
    if task == "ner":
        recogniser = EntityRecognition(tokenizer, length, config)
        recogniser.decode = options.decode
        return recogniser
    if task == "mlm":
        return FillMask(tokenizer, length, options.top or _MASK_CANDIDATES)
    if task == "nsp":
        return IsNext(tokenizer, length)
    if task == "clm":
        sampling = Sampling(options.max_new_tokens, options.temperature, options.top_k, options.top_p)
        return Completion(tokenizer, length, sampling, options.seed)
    if task == "score":
        return Likelihood(tokenizer, length, config.causal)
    return Embedding(tokenizer, length, options.per_token)


def _typed_records(options: PredictOptions, pairs: bool) -> list[Record]:
    records = []
    for number, (text, second) in enumerate(zip_longest(_listed(options.text), _listed(options.text_pair)), 1):
        fields = {"text": text} | ({} if second is None else {"text_pair": second})
        record = Record(fields, "--text", number, text, second)
        if pairs and text.strip() and not second:
            record.error = InputError("this task reads two texts. Give the second with --text-pair.")
        records.append(record)
    return records


def _predict(input: str | Path, options: PredictOptions, placement: Placement) -> Iterator[dict[str, Any]]:
    ranks, key, keep_errors = placement.ranks, options.output_key, options.on_error == "keep"
    source = open_model_source(options.model or ranks.from_leader(newest_model), options.tokenizer)
    network = load_model(source)
    task = choose_task(options.task, source, network.config, ("nsp", "score", "embed"))
    predictor = _predictor(task, source, network.config, options)
    pairs = bool(predictor.takes_pairs)
    if options.text is not None:
        chunks = iter([_typed_records(options, pairs)])
    else:
        reading = ReadOptions(options.input_format, options.encoding, options.text_columns, options.pair_column)
        chunks = arrived_chunks(stream_records(input, reading, pairs=pairs, keep_errors=keep_errors))
    runner = Runner(placement.place(network), ranks)
    failures = 0
    for record, prediction, error in answers(shared_chunks(chunks, ranks), predictor, runner, keep_errors):
        if key in record.fields:
            raise InputError(
                f"already has a field '{key}'. Put the answer elsewhere with --output-key.", record.source, record.line
            )
        # Entity offsets point into a text, so a record that came as tokens is given one.
        text = {"text": texts_of([record])[0]} if task == "ner" and record.tokens else {}
        yield text | record.fields | {key: prediction} | ({} if error is None else {"error": str(error)})
        failures += error is not None
    predictor.report_cuts("records")
    if failures:
        events.warn(f"{failures:,} records could not be answered; each has an 'error' field.")
