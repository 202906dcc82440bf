"""Train, dev and test: finding their files, and holding out dev data where there is none."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lmcli import events
from lmcli.data.readers import NoLabelsError, read_records
from lmcli.data.readers.columns import listed
from lmcli.data.readers.labels import label_key, unify_spellings
from lmcli.data.readers.source import counted
from lmcli.data.records import ReadOptions, Record, Shape
from lmcli.data.textfile import logical_suffix, source_name
from lmcli.errors import InputError

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 2000
_MOST_FRACTIONAL_CLASSES = 20
_PASSAGE_START = 300
_UNLABELLED = "no record has a label. Use a labelled file here; 'lmcli predict' reads this one."

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "devel", "development", "val", "valid", "validation", "testa"), "dev"),
    **dict.fromkeys(("test", "testing", "testb"), "test"),
}
_NOT_DATA_SUFFIXES = (".md", ".py", ".sh", ".ipynb", ".log", ".yaml", ".yml", ".pdf", ".zip", ".bak", ".lock")


@dataclass
class Split:
    name: str
    records: list[Record]
    paths: list[Path]
    held_out: bool = False


def training_splits(
    data: str | Path, shape: Shape, options: ReadOptions, *, dev: str | Path | None = None, seed: int = 0
) -> tuple[Split, Split]:
    """Train and dev. `dev` takes the place of a folder's own dev files."""
    train_paths, dev_paths = [Path(data)], []
    if Path(data).is_dir():
        train_paths = split_files(Path(data), "train") or _only_file(Path(data), "train")
        dev_paths = [] if dev else split_files(Path(data), "dev")
    if dev:
        is_folder = Path(dev).is_dir()
        dev_paths = (split_files(Path(dev), "dev") or _only_file(Path(dev), "dev")) if is_folder else [Path(dev)]
    train = _read_split("train", train_paths, shape, options)
    if not dev_paths:
        return _hold_out(train, seed)
    if _has_several_labels(train.records) and options.label_separator is None:
        options = replace(options, label_separator="")
    dev_split = _read_split("dev", dev_paths, shape, options)
    _align_labels(train.records + dev_split.records)
    unify_spellings(train.records + dev_split.records)
    return train, dev_split


def evaluation_split(data: str | Path, shape: Shape, options: ReadOptions, *, split: str | None = None) -> Split:
    """A file, or of a folder the named split, else test, else dev."""
    path = Path(data)
    name = split and _SPLIT_OF_WORD.get(split.lower())
    if split and not name:
        raise InputError(f"'{split}' is no split. Choose train, dev or test.")
    if not path.is_dir():
        return _read_split(name or _split_of(path) or "test", [path], shape, options)
    if name:
        return _read_split(name, split_files(path, name) or _only_file(path, name), shape, options)
    if test := split_files(path, "test"):
        try:
            return _read_split("test", test, shape, options)
        except NoLabelsError:
            if not split_files(path, "dev"):
                raise
            events.warn(f"{_shown(test)} has no labels to score against, so dev is used.")
    if dev := split_files(path, "dev"):
        return _read_split("dev", dev, shape, options)
    return _read_split("test", _only_file(path, "test or dev"), shape, options)


def _shown(paths: Sequence[Path]) -> str:
    return ", ".join(map(source_name, paths))


def _split_of(path: Path) -> str | None:
    """The last word of the name that names a split: `wnut17train.conll`, `eng.testa`, `devSet.csv`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", path.name).lower())
    splits = (_SPLIT_OF_WORD.get(re.sub(r"(set|data)$", "", word)) for word in reversed(words))
    return next(filter(None, splits), None)


def _entries(folder: Path) -> list[Path]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.", folder) from error
    ignored = re.compile(r"[.~]|readme|licen[cs]e|.*~$", re.IGNORECASE)
    return [path for path in paths if not ignored.match(path.name) and logical_suffix(path) not in _NOT_DATA_SUFFIXES]


def split_files(folder: Path, split: str) -> list[Path]:
    """A split's files. Several are its parts, unless one has the split's bare name."""
    paths = [path for path in _entries(folder) if not path.is_dir() and _split_of(path) == split]
    stems = {path: re.sub(r"(\.\w+)??(\.gz|\.bz2|\.xz)?$", "", path.name.lower(), count=1) for path in paths}
    bare = [path for path in paths if stems[path] in _SPLIT_OF_WORD]
    chosen = bare or paths
    if len(bare) > 1 or len({stems[path] for path in chosen}) < len(chosen):
        raise InputError(
            f"{listed(path.name for path in chosen)} look like copies of the {split} data. "
            "Keep one in the folder, or name the file.",
            folder,
        )
    if unused := [path.name for path in paths if path not in chosen]:
        events.note(f"{folder}: {listed(unused)} not used, since {split} is '{chosen[0].name}'.")
    elif len(chosen) > 1:
        events.note(f"{folder}: {split} is {listed(path.name for path in chosen)} together.")
    return chosen


def _only_file(folder: Path, wanted: str) -> list[Path]:
    """The one data file of a folder in which no name tells a split."""
    entries = _entries(folder)
    files = [path for path in entries if not path.is_dir()]
    if len(files) == 1 and _split_of(files[0]) is None:
        return files
    if entries and not files:
        raise InputError(
            f"holds only folders ({listed(path.name for path in entries)}). Name the one with the data; "
            "a folder for each class is not read, so put such texts in a CSV with a label column.",
            folder,
        )
    holds = f"holds {listed(path.name for path in files)} but" if files else "has"
    raise InputError(f"{holds} no {wanted} file. Put '{wanted.split()[0]}' in its name, or name a file.", folder)


def _has_several_labels(records: Sequence[Record]) -> bool:
    return any(record.labels is not None for record in records)


def _align_labels(records: Sequence[Record]) -> None:
    """Where one file gives texts several labels, so do the files that happen to give each one."""
    if _has_several_labels(records):
        for record in records:
            if record.label is not None:
                record.labels, record.label = [record.label], None


def lack_of(record: Record, shape: Shape, has_pairs: bool) -> str | None:
    """What keeps a record out of training and scoring."""
    if not (record.tokens or (record.text or "").strip()):
        return "no text"
    if has_pairs and not (record.text_pair or "").strip():
        return "no second text"
    if shape == "qa" and not (record.question or "").strip():
        return "no question"
    labels = (record.label, record.labels, record.tags, record.entities, record.answers)
    return None if any(given is not None for given in labels) else "no label"


def _read_split(name: str, paths: list[Path], shape: Shape, options: ReadOptions) -> Split:
    records = [record for path in paths for record in _usable(read_records(path, shape, options), shape)]
    _align_labels(records)
    if all(record.labels == [] or record.answers == [] for record in records):
        raise NoLabelsError(_UNLABELLED, _shown(paths))
    if {record.label and label_key(record.label) for record in records} == {"-1"}:
        raise NoLabelsError(
            "every label is -1, which marks data whose labels are withheld. "
            "Use a labelled file here; 'lmcli predict' reads this one.",
            _shown(paths),
        )
    unify_spellings(records)
    return Split(name, records, paths)


def _usable(records: list[Record], shape: Shape) -> list[Record]:
    source = records[0].source
    has_pairs = any(record.text_pair for record in records)
    usable = []
    left_out: dict[str, list[int]] = defaultdict(list)
    for record in records:
        if lack := lack_of(record, shape, has_pairs):
            left_out[lack].append(record.line)
        else:
            usable.append(record)
    if not usable and "no label" in left_out:
        raise NoLabelsError(_UNLABELLED, source)
    if not usable:
        raise InputError("no record has any text. Name the column that holds it with --text-column.", source)
    for lack, lines in left_out.items():
        events.warn(f"{source}: left out {counted(len(lines), 'record')} with {lack} (first at line {lines[0]}).")
    return usable


def _stratum(record: Record) -> Hashable:
    """The label, or for tagged text its set of entity types."""
    types = {tag[2:] for tag in (record.written_tags and record.tags) or ()}
    types |= {entity.type for entity in record.entities or ()} | set(record.labels or ())
    return record.label or tuple(sorted(types - {""}))


def _sameness(record: Record) -> str:
    """Equal for records that belong on one side: duplicates, and the questions about one passage."""
    text = f"{record.text} \0 {record.text_pair}"
    if record.choices:
        text = f"{record.text} {sorted(record.choices)}"[:_PASSAGE_START]
    return " ".join(text.casefold().split())


def _hold_out(whole: Split, seed: int) -> tuple[Split, Split]:
    records = whole.records
    duplicates: dict[str, list[int]] = defaultdict(list)
    for index, record in enumerate(records):
        duplicates[_sameness(record)].append(index)
    if len(duplicates) < 2:
        raise InputError("has too few different examples to hold some out. Add more, or give --dev.", whole.paths[0])
    groups = list(duplicates.values())
    random.Random(seed).shuffle(groups)
    strata = [_stratum(records[group[0]]) for group in groups]
    sizes = Counter(strata)
    # Each stratum's groups are spread evenly over 0..1, so that any first part is stratified.
    # Labels that hardly repeat are scores, not classes: those are drawn at random.
    seen: Counter[Hashable] = Counter()
    ranked = []
    are_classes = 2 * len(sizes) <= len(groups) or len(groups) < 20
    if len(sizes) > _MOST_FRACTIONAL_CLASSES and any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", str(name)) for name in sizes):
        are_classes = False
    for order, (group, stratum) in enumerate(zip(groups, strata, strict=True)):
        seen[stratum] += 1
        place = (seen[stratum] - 0.5) / sizes[stratum] if are_classes else order / len(groups)
        ranked.append((are_classes and seen[stratum] == sizes[stratum], place, group))
    # A class's last group comes after all others, which leaves every class in train.
    ranked.sort(key=lambda entry: entry[:2])
    wanted = min(MAX_HELD_OUT, max(1, round(HELD_OUT_SHARE * len(records))))
    held: set[int] = set()
    for is_last, _, group in ranked:
        if not is_last and len(held) + len(group) <= wanted:
            held.update(group)
    held = held or set(ranked[0][2])
    train = [record for index, record in enumerate(records) if index not in held]
    dev = [records[index] for index in sorted(held)]
    events.note(f"No dev data, so {len(dev):,} of the {len(records):,} examples are held out; --dev names a file.")
    return Split("train", train, whole.paths), Split("dev", dev, whole.paths, held_out=True)
