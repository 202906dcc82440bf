"""`lmcli corpus dedup`: keep the first of documents that repeat each other, and none that quotes a test."""

import hashlib
from collections import Counter
from functools import partial
from itertools import chain
from typing import IO

import numpy as np

from lmcli import events
from lmcli.corpus.cluster.sifting import sift_parts
from lmcli.corpus.outputs import scratch_file
from lmcli.data.corpora.files import CorpusOptions, open_corpus_files
from lmcli.data.files.names import is_pipe
from lmcli.errors import InputError
from lmcli.options.corpus import DedupOptions
from lmcli.options.fields import as_names
from lmcli.results import CorpusResult
from lmcli.runtime.extras import require
from lmcli.stages.api import command
from lmcli.stages.corpus.run import CorpusRun


def _quoted(run: CorpusRun, options: DedupOptions) -> bytes:
    from lmcli.corpus.dedup.overlap import example_texts, quotes_of

    if not options.against:
        return b""
    if any(map(is_pipe, names := as_names(options.against))):
        raise InputError("--against takes a file or a folder, not a pipe.")
    files = list(chain(*open_corpus_files(names, CorpusOptions(), run.cache, markup=True)))
    quotes = quotes_of(chain.from_iterable(map(example_texts, files)), options.against_words)
    if not len(quotes):
        raise InputError("has no text for --against to look for.", files[0].path)
    events.note(
        f"Looking for {len(quotes):,} passages of up to {options.against_words} words from the evaluation data."
    )
    return quotes.tobytes()


def _sign(run: CorpusRun, options: DedupOptions, signatures: IO[bytes]) -> list[int]:
    """Write a row for each record, and return how many each file has."""
    from lmcli.corpus.dedup.signatures import signer

    counts: Counter[int] = Counter()
    for block, signed in run.through(partial(signer, _quoted(run, options), options.against_words, not options.exact)):
        signatures.write(signed.parts[0])
        counts.update(file for file, _ in block.places)
    signatures.flush()
    return [counts[file] for file in range(len(run.reader.files))]


def _write(run: CorpusRun, rows: np.ndarray, originals: np.ndarray, counts: list[int]) -> None:
    from lmcli.corpus.dedup.verdicts import Verdicts

    verdicts = Verdicts(rows, originals, run.reader.names, counts)
    for done, sifted in verdicts.sift_blocks(run.reader.blocks(), range(len(rows))):
        run.outputs.take(sifted)
        run.progress("writing", done, len(rows), "records", finished=done == len(rows))


def _on_cluster(run: CorpusRun, options: DedupOptions) -> None:
    from lmcli.corpus.cluster.dedup import find_duplicates

    quoted, similarity = _quoted(run, options), None if options.exact else options.similarity
    with run.on_cluster(hashlib.sha256(quoted).hexdigest()) as job:
        sift_parts(job, find_duplicates(job, quoted, options.against_words, similarity, run.stops), run.outputs)


@command(DedupOptions)
def corpus_dedup(options: DedupOptions) -> CorpusResult:
    require("corpus dedup", "corpus", "xxhash")
    from lmcli.corpus.dedup.duplicates import mark_duplicates
    from lmcli.corpus.dedup.signatures import ROW

    run = CorpusRun("dedup", options)
    if options.cluster is not None:
        _on_cluster(run, options)
        return run.outputs.account("dedup")
    with run.outputs.writing() as outputs:
        spool, signatures, marks, runs = (outputs.enter_context(scratch_file(run.cache)) for _ in range(4))
        run.reader.keep_pipes_in(spool)
        counts = _sign(run, options, signatures)
        if total := sum(counts):
            # Written, not left sparse: a full disk is then an error here, and not a crash in the mapping.
            marks.writelines(bytes(8 * min(1 << 16, total - start)) for start in range(0, total, 1 << 16))
            marks.flush()
            rows, originals = np.asarray(np.memmap(signatures, ROW, "r")), np.asarray(np.memmap(marks, np.int64, "r+"))
            for share in mark_duplicates(rows, None if options.exact else options.similarity, originals, runs):
                run.progress("comparing", 100 * share, 100, "%", finished=share == 1)
            _write(run, rows, originals, counts)
    return run.outputs.account("dedup")
