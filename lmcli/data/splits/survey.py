"""All of DATA as it is, with the faults that training would stop at or leave out counted instead."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from lmcli import events
from lmcli.data.files.names import is_hub_name, is_pipe
from lmcli.data.readers import NoLabelsError, check_labelled, detect_shape, read_records, stream_records
from lmcli.data.readers.detection import options_for
from lmcli.data.readers.examples.labels import UnclearLabelsError
from lmcli.data.readers.examples.scores import are_scores
from lmcli.data.records import ReadOptions, Record, Shape
from lmcli.data.splits import align_labels, lack_of, why_withheld
from lmcli.data.splits.locations import split_paths
from lmcli.data.tags import ill_formed, scheme_name
from lmcli.errors import InputError

# A larger file may be a corpus, which is told from its start and not read whole.
_SMALL_BYTES = 10 << 20


@dataclass
class SplitSurvey:
    name: str
    paths: list[Path]
    records: list[Record]  # all that are well formed, labelled or not
    left_out: dict[str, int]  # those among them that training skips, by what they lack
    malformed: list[InputError]
    scheme: str | None
    ill_formed_tags: list[tuple[str, int, str]]  # the file, the sentence's first line, and the tag


@dataclass
class Survey:
    shape: Shape
    splits: list[SplitSurvey]


def data_shape(data: str | Path, options: ReadOptions) -> Shape | None:
    """What DATA's first file holds; None for plain text. Scores count as "text". A pipe is used up."""
    with events.listening(lambda _: None):
        paths = [path for paths in split_paths(data).values() for path in paths]
    return detect_shape(paths[0], options_for(paths[0], paths, options))


def survey(data: str | Path, options: ReadOptions, shape: Shape | None = None) -> Survey:
    """Raises `NoLabelsError` where nothing is labelled. A pipe can be read only once, so it must have labels."""
    try:
        located = split_paths(data)
    except InputError as error:
        if shape or not Path(data).is_dir() or "look like copies" in error.cause:
            raise
        raise NoLabelsError(error.cause, error.path) from None
    everything = [path for paths in located.values() for path in paths]
    found, options = shape, replace(options, guesses_direction=True)
    if shape is None and not is_pipe(data) and (found := data_shape(data, options)) is None:
        if not (options.label_column or options.label_separator):
            raise NoLabelsError("is plain text, which has no labels.", str(data))
        found = "text"
    read: dict[str, list[Record]] = {name: [] for name in located}
    for name, paths in located.items():
        for path in paths:
            read[name] += _read(path, found, options_for(path, everything, options), path == everything[0])
    sound = [record for records in read.values() for record in records if not record.error]
    found = found or _shape_of(sound)
    if sound and all(lack_of(record, found, False) for record in sound):
        raise NoLabelsError("has no labelled records.", str(data))
    align_labels(sound)
    if shape is None and found == "text" and are_scores(sound):
        found = "scored"
    return Survey(found, [_split_survey(name, located[name], records, found) for name, records in read.items()])


def _shape_of(records: list[Record]) -> Shape:
    marks: dict[str, Shape] = {"choices": "choice", "question": "qa", "written_tags": "tagged", "entities": "tagged"}
    marks |= {"tags": "words", "target": "target"}
    return next((shape for name, shape in marks.items() if any(getattr(record, name) for record in records)), "text")


def _read(path: Path, shape: Shape | None, options: ReadOptions, needs_labels: bool) -> list[Record]:
    try:
        if is_hub_name(path) or (path.is_file() and path.stat().st_size > _SMALL_BYTES):
            check_labelled(path, options)
        records = read_records(path, shape, options, keep_errors=True)
    except NoLabelsError as error:
        if needs_labels:
            if options.label_column or isinstance(error, UnclearLabelsError):
                raise InputError(error.cause, error.path, error.line) from None
            raise
        streamed = stream_records(path, options, keep_errors=True, shape=shape)
        records = [record for record in streamed if record.error or record.text]
    else:
        if not why_withheld(records):
            return records
    for record in records:
        record.label = record.labels = record.answers = None
    return records


def _split_survey(name: str, paths: list[Path], read: list[Record], shape: Shape) -> SplitSurvey:
    records = [record for record in read if not record.error]
    has_pairs = any(record.text_pair for record in records)
    lacks = Counter(filter(None, (lack_of(record, shape, has_pairs) for record in records)))
    written = [(record, record.written_tags) for record in records if record.written_tags]
    scheme = scheme_name([tags for _, tags in written]) if written else None
    faults = [
        (record.source, record.line, tags[at]) for record, tags in written for at in ill_formed(tags, scheme or "")
    ]
    return SplitSurvey(name, paths, records, dict(lacks), [r.error for r in read if r.error], scheme, faults)
