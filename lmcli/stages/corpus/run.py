"""What every `lmcli corpus` command does: open its inputs and outputs, and pass blocks through its work."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lmcli import events
from lmcli.corpus.cluster.job import Job, open_job, refuse_pipes
from lmcli.corpus.cluster.sifting import sift_parts, sifted
from lmcli.corpus.outputs import Outputs, records_file
from lmcli.corpus.reading import Block, Reader
from lmcli.corpus.workers import BlockResult, MakeWork, Work
from lmcli.data.corpora.files import open_corpus_files, report_joining, size_of
from lmcli.errors import InputError
from lmcli.options.corpus import CorpusStepOptions
from lmcli.options.fields import as_names
from lmcli.runtime.cores import usable_cores
from lmcli.stages.inputs import model_files
from lmcli.store.workspace import cache_folder


class CorpusRun:
    def __init__(self, command: str, options: CorpusStepOptions, folder: Path | None = None):
        self._command, self._options = command, options
        out: Any = Path(options.out) if isinstance(options.out, str) else options.out
        if (out is None and folder is None) or str(out) == "-":
            raise InputError("name a file for the records with out=, or pass one that is open for bytes.")
        rejects = None if options.rejects is None else Path(options.rejects)
        if str(rejects) == "-":
            raise InputError("stdout takes the records that are kept. Give --rejects a file name.")
        sources = as_names(options.inputs) or ["-"]
        if options.cluster is not None:
            refuse_pipes(sources)
            if options.procs is not None:
                raise InputError("--procs counts local processes, and --cluster uses the cluster's: choose one.")
            if not isinstance(out, Path) and folder is None:
                raise InputError("workers cannot write to a pipe. With --cluster, give -o a file on shared storage.")
        self.stops = options.on_error == "stop"
        consulted: list[str | Path] = [*model_files(getattr(options, "model", None))]
        consulted += [name for key in ("against", "bad_words") for name in as_names(getattr(options, key, None))]
        self.outputs = Outputs(
            out, folder, rejects, lambda path, flag: records_file(path, options.overwrite, flag, sources, consulted)
        )
        if isinstance(out, Path) and rejects and out.resolve() == rejects.resolve():
            raise InputError("-o and --rejects name the same file. Give each its own.")
        if folder and folder.resolve() in {Path(name).resolve() for name in sources}:
            raise InputError("is an input, so --split-into must not write there. Name another place.", folder)
        written = {path.resolve() for path in (*self.outputs.named, *(folder.glob("*.jsonl") if folder else ()))}
        # The commands of a pipe share one terminal, and their bars would overwrite each other.
        self._shows_progress = out is None or isinstance(out, Path) or out.seekable()
        self.cache = cache_folder(options.cache_dir)
        keep_errors = options.on_error == "reject"
        self.files_of_source = open_corpus_files(
            sources, options.corpus_reading, self.cache, markup=True, keep_errors=keep_errors, outputs=written
        )
        files = [file for some in self.files_of_source for file in some]
        report_joining(files)
        self.reader = Reader(files)

    def progress(self, activity: str, done: float, total: float | None, unit: str, finished: bool = False) -> None:
        if self._shows_progress:
            total = total and max(total, done)
            events.emit(events.Progress(f"{self._command}: {activity}", done, total, unit, finished=finished))

    def through(self, make_work: MakeWork, reader: Reader | None = None) -> Iterator[tuple[Block, BlockResult]]:
        reader = reader or self.reader
        done, total, procs = 0, size_of(reader.files), self._options.procs or usable_cores()
        for block, reply in reader.through(make_work, procs, self.stops):
            yield block, reply
            self.progress("reading", done := done + len(block.lines), total, "bytes")
        self.progress("reading", done, total, "bytes", finished=True)

    @contextmanager
    def on_cluster(self, consulted: object) -> Iterator[Job]:
        """`consulted` is whatever decides the result besides the options and the inputs."""
        options = self._options
        settings = {name: getattr(options, name) for name in options.changed() if name not in ("cluster", "overwrite")}
        job = open_job(self._command, str(options.cluster), self.cache, settings, self.reader.files, consulted)
        with job as opened, self.outputs.writing(by_others=True):
            yield opened

    def sift(self, make_work: partial[Work]) -> None:
        if self._options.cluster is not None:
            with self.on_cluster([make_work.args, make_work.keywords]) as job:
                sift_parts(job, [partial(sifted, make_work, self.stops)] * len(job.parts), self.outputs)
            return
        with self.outputs.writing():
            for _, result in self.through(make_work):
                self.outputs.take(result)
