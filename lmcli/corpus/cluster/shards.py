"""`tokenize -o` as tasks: each part becomes shards of its own, which are then numbered in a row."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from lmcli.corpus.cluster.job import Job
from lmcli.data.corpora.corpus import Corpus, file_pieces
from lmcli.data.corpora.parts import Part, with_true_lines
from lmcli.data.shards.encoding import encode_pieces, ids_hash, summary
from lmcli.data.shards.files import ShardFiles, shard_name
from lmcli.data.tokenizer import Tokenizer
from lmcli.store.atomic import writing
from lmcli.store.manifest import Manifest
from lmcli.store.ownership import clear


def _encode(tokenizer: Path, sentences: bool, part: Part, folder: Path) -> dict[str, Any]:
    with with_true_lines(part):
        pieces = (piece for file in part for piece in file_pieces(file))
        encoded = encode_pieces(pieces, Tokenizer.load(tokenizer), folder, sentences)
    return encoded | {"inputs": {str(file.path): file.sha256 for file in part if file.starts_file}}


def _copy(source: Path, target: Path) -> None:
    with writing(target) as aside:
        shutil.copyfile(source, aside)


def _fingerprint(folder: Path, listing: list[dict[str, Any]], tokenizer_fingerprint: str) -> str:
    """One worker reads all the ids, since SHA-256 cannot be computed in parts."""
    content = ids_hash(tokenizer_fingerprint)
    for _, shard in ShardFiles(folder, listing):
        content.update(shard.ids.data)
    return content.hexdigest()


def write_shards_in_parts(
    job: Job, corpus: Corpus, tokenizer: Tokenizer, folder: Path, manifest: Manifest
) -> dict[str, Any]:
    """As `write_shards`. It also puts the hashes of the inputs in `manifest`."""
    tokenizer.save(folder := folder.absolute())
    tokenizer.save(job.folder)  # the output is cleared by a rerun, while this run's tasks may still be starting
    encode = partial(_encode, job.folder, manifest.settings["sentences"])
    done = job.once("encoding", [partial(encode, part) for part in job.parts], reads_parts=True)
    listing: list[dict[str, Any]] = []
    copies = []
    for own, facts in done:
        manifest.inputs |= facts["inputs"]
        for entry in facts["shards"]:
            listing.append(entry | {"file": (name := shard_name(len(listing)))})
            copies.append((partial(_copy, own / entry["file"], folder / name), [folder]))
    unknown, dropped = (sum(facts[key] for _, facts in done) for key in ("unknown", "dropped"))
    corpus.check_divided(dropped + sum(entry["documents"] for entry in listing))
    result = summary(corpus, listing, unknown, dropped)
    job.run("copying", copies)
    clear(folder, "shards", only_half_written=True)  # by a worker that was killed
    (fingerprint,) = job.run("hashing", [(partial(_fingerprint, folder, listing, tokenizer.fingerprint), [folder])])
    manifest.settings["shards"] = listing
    return result | {"fingerprint": fingerprint}
