"""The three passes of `corpus dedup` as tasks: a part is signed, a run or a bucket compared, and a part sifted."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from lmcli import events
from lmcli.corpus.cluster.job import Job
from lmcli.corpus.cluster.sifting import Sifter
from lmcli.corpus.dedup.duplicates import ENTRY, Round, bucket_edges, match_bucket, match_run, rounds, runs_of
from lmcli.corpus.dedup.signatures import ROW, signer
from lmcli.corpus.dedup.verdicts import Verdicts
from lmcli.corpus.reading import Reader
from lmcli.corpus.workers import BlockResult
from lmcli.data.corpora.parts import Part, with_true_lines
from lmcli.store.atomic import read_json, write_bytes, write_json, writing

_QUOTES, _ROWS, _ORIGINALS, _SOURCES, _GROUPS = "quotes", "rows", "originals", "sources.json", "groups"
_MARK = np.dtype([("document", "<i8"), ("original", "<i8")])


def _mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def _write_groups(folder: Path, items: np.ndarray, edges: np.ndarray) -> None:
    """One file for all the tasks of the next step. It starts with the byte offset of each one's group."""
    offsets = (8 * len(edges) + items.itemsize * edges).astype("<i8")
    write_bytes(folder / _GROUPS, offsets.tobytes() + items.tobytes())


def _read_groups(folders: Sequence[Path], number: int, dtype: np.dtype) -> np.ndarray:
    groups = []
    for folder in folders:
        with (folder / _GROUPS).open("rb") as file:
            file.seek(8 * number)
            start, end = np.frombuffer(file.read(16), "<i8").tolist()
            file.seek(start)
            groups.append(file.read(end - start))
    return np.frombuffer(b"".join(groups), dtype)


def _sign(shared: Path, quote_words: int, near: bool, stops: bool, part: Part, folder: Path) -> list[int]:
    """Returns the number of records in each of the part's files."""
    counts: Counter[int] = Counter()
    make_work = partial(signer, (shared / _QUOTES).read_bytes(), quote_words, near)
    with with_true_lines(part), writing(folder / _ROWS) as aside, aside.open("wb") as rows:
        for block, signed in Reader(part).through(make_work, 1, stops):
            rows.write(signed.parts[0])
            counts.update(file for file, _ in block.places)
    return [counts[file] for file in range(len(part))]


def _match_run(
    shared: Path,
    keys: Round | None,
    runs: list[range],
    number: int,
    before: Path | None,
    buckets: list[Path],
    folder: Path,
) -> None:
    """Bring a run's originals up to date with the last round's buckets, and start the next round, if there is one."""
    run = runs[number]
    originals = np.fromfile(before / _ORIGINALS, "<i8") if before else np.zeros(len(run), "<i8")
    marks = _read_groups(buckets, number, _MARK)
    originals[marks["document"] - run.start] = marks["original"]
    if keys is not None:
        entries = match_run(_mapped(shared / _ROWS, ROW), run, keys, originals)
        if len(runs) > 1:
            _write_groups(folder, entries, bucket_edges(entries, len(runs)))
    write_bytes(folder / _ORIGINALS, originals.tobytes())


def _match_bucket(shared: Path, keys: Round, runs: list[range], matched: list[Path], number: int, folder: Path) -> None:
    found = match_bucket(_mapped(shared / _ROWS, ROW), _read_groups(matched, number, ENTRY), keys)
    marks = np.empty(len(found[0]), _MARK)
    marks["document"], marks["original"] = found
    marks.sort(order="document")
    _write_groups(folder, marks, np.searchsorted(marks["document"], [0, *(run.stop for run in runs)]))


def _compare(job: Job, total: int, similarity: float | None) -> None:
    """The runs, the buckets and the order of the rounds are those of `mark_duplicates`, and so is the result."""
    runs, every = runs_of(total), rounds(similarity)
    matched: list[Path] = []
    buckets: list[Path] = []
    for turn, keys in enumerate([*every, None]):
        tasks = [
            partial(_match_run, job.folder, keys, runs, number, matched[number] if turn else None, buckets)
            for number in range(len(runs))
        ]
        matched = [done.folder for done in job.once(f"runs{turn}", tasks)]
        job.drop(f"runs{turn - 1}")
        job.drop(f"buckets{turn - 1}")
        if keys is not None and len(runs) > 1:
            tasks = [partial(_match_bucket, job.folder, keys, runs, matched, number) for number in range(len(runs))]
            buckets = [done.folder for done in job.once(f"buckets{turn}", tasks)]
        events.emit(events.Progress("dedup: comparing", turn, len(every), "rounds", finished=keys is None))
    pieces = [(folder / _ORIGINALS, 8 * len(run)) for folder, run in zip(matched, runs, strict=True)]
    job.join(pieces, job.folder / _ORIGINALS, "joining_originals")


def _sifted(shared: Path, records: range, part: Part) -> Iterator[BlockResult]:
    rows, originals = _mapped(shared / _ROWS, ROW), _mapped(shared / _ORIGINALS, np.dtype("<i8"))
    verdicts = Verdicts(rows, originals, *read_json(shared / _SOURCES, list))
    with events.only_progress():  # the first pass has said what the readers find
        yield from (result for _, result in verdicts.sift_blocks(Reader(part).blocks(), records))


def find_duplicates(job: Job, quoted: bytes, quote_words: int, similarity: float | None, stops: bool) -> list[Sifter]:
    """Do the first two passes, and return the third for each part."""
    write_bytes(job.folder / _QUOTES, quoted)
    sign = partial(_sign, job.folder, quote_words, similarity is not None, stops)
    signed = job.once("signing", [partial(sign, part) for part in job.parts], reads_parts=True)
    job.join([(folder / _ROWS, ROW.itemsize * sum(counts)) for folder, counts in signed], job.folder / _ROWS, "joining")
    job.drop("signing")

    names: list[str] = []
    totals: list[int] = []
    for part, (_, counts) in zip(job.parts, signed, strict=True):
        for file, count in zip(part, counts, strict=True):
            if file.starts_file:
                names.append(file.name)
                totals.append(0)
            totals[-1] += count
    write_json(job.folder / _SOURCES, [names, totals])
    _compare(job, sum(totals), similarity)
    firsts = list(accumulate((sum(counts) for _, counts in signed), initial=0))
    return [partial(_sifted, job.folder, range(*firsts[number : number + 2])) for number in range(len(signed))]
