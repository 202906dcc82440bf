"""Each part's records go to files of its own, which the workers then join into the command's outputs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lmcli.corpus.cluster.job import Job
from lmcli.corpus.outputs import Outputs
from lmcli.corpus.reading import Reader
from lmcli.corpus.workers import BlockResult, MakeWork
from lmcli.data.corpora.parts import Part, with_true_lines
from lmcli.store.single_file import OutputFile

Sifter = Callable[[Part], Iterator[BlockResult]]


def sifted(make_work: MakeWork, stops: bool, part: Part) -> Iterator[BlockResult]:
    return (result for _, result in Reader(part).through(make_work, 1, stops))


def _write_part(sifter: Sifter, part: Part, places: Sequence[Path | None], folder: Path) -> dict[str, Any]:
    """A compressed output is compressed here: gzip, bzip2 and xz all read several streams in a row as one."""
    out, split, rejects = (place and folder / f"{number}{place.suffix}" for number, place in enumerate(places))
    outputs = Outputs(out, split, rejects, lambda path, flag: OutputFile(path, False, []))
    with with_true_lines(part), outputs.writing():
        for result in sifter(part):
            outputs.take(result)
    targets = {own: place for own, place in ((out, places[0]), (rejects, places[2])) if own and place}
    if split and places[1]:
        targets |= {split / f"{name}.jsonl": places[1] / f"{name}.jsonl" for name in outputs.kept}
    files = [(str(target), str(own.relative_to(folder)), own.stat().st_size) for own, target in targets.items()]
    return {"kept": outputs.kept, "reasons": outputs.reasons, "noted": outputs.noted, "files": files}


def sift_parts(job: Job, sifters: Sequence[Sifter], outputs: Outputs) -> None:
    """Within `outputs.writing`, with a sifter for each of the job's parts."""
    tasks = [partial(_write_part, *pair, outputs.places) for pair in zip(sifters, job.parts, strict=True)]
    pieces = defaultdict(list)
    for folder, facts in job.once("sifting", tasks, reads_parts=True):
        for name in ("kept", "reasons", "noted"):
            getattr(outputs, name).update(facts[name])
        for target, own, size in facts["files"]:
            pieces[Path(target)].append((folder / own, size))
    for target, some in pieces.items():
        job.join(some, outputs.aside(target).absolute())
