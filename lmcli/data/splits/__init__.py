"""Train, dev and test, as the records that can be trained on or scored."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lmcli import events
from lmcli.data.files.names import source_name
from lmcli.data.readers import NoLabelsError, read_records
from lmcli.data.readers.detection import options_for
from lmcli.data.readers.examples.labels import label_key, unify_spellings
from lmcli.data.readers.formats.folders import SPLIT_OF_WORD, split_of
from lmcli.data.readers.source import counted
from lmcli.data.records import ReadOptions, Record, Shape
from lmcli.data.splits.holdout import fold_numbers, held_out_indices, sameness
from lmcli.data.splits.locations import has_splits, split_files, unsplit_files
from lmcli.errors import InputError

__all__ = ["Split", "evaluation_split", "has_splits", "sameness", "split_files", "training_splits"]

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 2000
_USE_LABELLED = "Use a labelled file here; 'lmcli predict' reads this one."


@dataclass
class Split:
    name: str
    records: list[Record]
    paths: list[Path]  # files, folders of texts, or splits on the hub
    held_out: bool = False


def training_splits(
    data: str | Path | Sequence[str],
    shape: Shape,
    options: ReadOptions,
    *,
    dev: str | Path | None = None,
    seed: int = 0,
    needs_dev: bool = True,
) -> tuple[Split, Split]:
    """Train and dev, of one DATA or several. `dev` takes the place of the folders' own dev files."""
    names = [data] if isinstance(data, str | Path) else data
    train_paths = list(dict.fromkeys(path for name in names for path in named_paths(name, "train")))
    if not needs_dev:
        return read_split("train", train_paths, shape, options), Split("dev", [], [])
    own_dev = (path for name in names if has_splits(name) for path in split_files(Path(name), "dev"))
    dev_paths = named_paths(dev, "dev") if dev else list(dict.fromkeys(own_dev))
    everything = train_paths + dev_paths
    train = read_split("train", train_paths, shape, options, everything)
    if not dev_paths:
        return hold_out(train, seed)
    if _has_several_labels(train.records) and options.label_separator is None:
        options = replace(options, label_separator="")
    first = train.records[0]
    if options.separator and list(first.fields) == ["1", "2"] and not (options.label_column or options.text_columns):
        # A few lines of dev cannot tell at which end the label is.
        options = replace(options, label_column="2" if first.text == str(first.fields["1"]).strip() else "1")
    dev_split = read_split("dev", dev_paths, shape, options, everything)
    align_labels(train.records + dev_split.records)
    return train, dev_split


def evaluation_split(data: str | Path, shape: Shape, options: ReadOptions, *, split: str | None = None) -> Split:
    """A file, or of a folder the named split, else test, else dev."""
    path = Path(data)
    name = split and SPLIT_OF_WORD.get(split.lower())
    if split and not name:
        raise InputError(f"'{split}' is no split. Choose train, dev or test.")
    if not has_splits(data):
        return read_split(name or split_of(path.name) or "test", [path], shape, options)
    if name:
        return read_split(name, named_paths(data, name), shape, options)
    if test := split_files(path, "test"):
        try:
            return read_split("test", test, shape, options)
        except NoLabelsError:
            if not split_files(path, "dev"):
                raise
            events.warn(f"{_shown(test)} has no labels to score against, so dev is used.")
    if dev := split_files(path, "dev"):
        return read_split("dev", dev, shape, options)
    return read_split("test", unsplit_files(path, "test or dev"), shape, options)


def named_paths(data: str | Path, split: str) -> list[Path]:
    path = Path(data)
    return (split_files(path, split) or unsplit_files(path, split)) if has_splits(data) else [path]


def _shown(paths: Sequence[Path]) -> str:
    return ", ".join(map(source_name, paths))


def _has_several_labels(records: Sequence[Record]) -> bool:
    return any(record.labels is not None for record in records)


def align_labels(records: Sequence[Record]) -> None:
    """Across files: one spelling for each label, and lists of labels in all if any has them."""
    if _has_several_labels(records):
        for record in records:
            if record.label is not None:
                record.labels, record.label = [record.label], None
    unify_spellings(records)


def lack_of(record: Record, shape: Shape, has_pairs: bool) -> str | None:
    """What keeps a record out of training and scoring."""
    if not (record.tokens or (record.text or "").strip()):
        return "no text"
    if has_pairs and not (record.text_pair or "").strip():
        return "no second text"
    if shape == "qa" and not (record.question or "").strip():
        return "no question"
    labels = (record.label, record.labels, record.tags, record.entities, record.answers, record.target)
    return None if labels.count(None) < len(labels) else "no label"


def why_withheld(records: Sequence[Record]) -> str | None:
    """Test files often fill the place of their labels with something that is none."""
    if {label_key(record.label) for record in records if record.label} == {"-1"}:
        return "every label is -1, which marks data whose labels are withheld."
    if all(record.labels == [] or record.answers == [] for record in records):
        return "no record has a label."
    return None


def read_split(name: str, paths: list[Path], shape: Shape, options: ReadOptions, among: Sequence[Path] = ()) -> Split:
    records = []
    for path in paths:
        read = read_records(path, shape, options_for(path, among or paths, options), split=name)
        records += _usable(read, shape, path)
    if cause := why_withheld(records):
        raise NoLabelsError(f"{cause} {_USE_LABELLED}", _shown(paths))
    align_labels(records)
    return Split(name, records, paths)


def _usable(records: list[Record], shape: Shape, path: Path) -> list[Record]:
    source = source_name(path)
    has_pairs = any(record.text_pair for record in records)
    usable = []
    left_out: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if lack := lack_of(record, shape, has_pairs):
            left_out[lack].append(record)
        else:
            usable.append(record)
    if not usable and "no label" in left_out:
        raise NoLabelsError(f"no record has a {'target' if shape == 'target' else 'label'}. {_USE_LABELLED}", source)
    if not usable:
        flag = "--text-column" if "no text" in left_out else "--pair-column"
        raise InputError(
            f"no record has {' and '.join(left_out).replace('no ', 'any ')}. Name the column with {flag}.", source
        )
    for lack, (first, *others) in left_out.items():
        place = f"line {first.line}" if first.source == source else first.source
        events.warn(f"{source}: left out {counted(1 + len(others), 'record')} with {lack} (first at {place}).")
    return usable


def hold_out(whole: Split, seed: int) -> tuple[Split, Split]:
    records = whole.records
    wanted = min(MAX_HELD_OUT, max(1, round(HELD_OUT_SHARE * len(records))))
    if not (held := held_out_indices(records, wanted, seed)):
        alike = ", as conversations that begin alike count as one" * bool(records[0].messages)
        cause = f"has too few different examples to hold some out{alike}. Add more, or give --dev."
        raise InputError(cause, whole.paths[0])
    train = [record for index, record in enumerate(records) if index not in held]
    dev = [records[index] for index in sorted(held)]
    events.note(f"No dev data, so {len(dev):,} of the {len(records):,} examples are held out; --dev names a file.")
    return Split("train", train, whole.paths), Split("dev", dev, whole.paths, held_out=True)


def folds_of(whole: Split, count: int, seed: int) -> Iterator[tuple[Split, Split]]:
    """Train and dev for each fold. Every record is in one dev."""
    places = fold_numbers(whole.records, count, seed)
    if (found := len(set(places))) < count:
        raise InputError(f"has only {found} different examples, too few for --folds {count}.", whole.paths[0])
    for fold in range(count):
        dev, train = (
            [r for r, place in zip(whole.records, places, strict=True) if (place == fold) == side]
            for side in (True, False)
        )
        yield Split("train", train, whole.paths), Split("dev", dev, whole.paths, held_out=True)
