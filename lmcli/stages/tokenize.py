"""`lmcli tokenize`: show the tokens of texts, or turn a corpus into token shards."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

from lmcli import events
from lmcli.corpus.cluster.job import open_job, refuse_pipes
from lmcli.corpus.cluster.shards import write_shards_in_parts
from lmcli.data.corpora.corpus import Corpus
from lmcli.data.readers import stream_records
from lmcli.data.shards import shards_manifest, write_shards
from lmcli.data.shards.encoding import report_unknown_rate
from lmcli.data.tokenizer import Tokenizer
from lmcli.options.fields import as_names
from lmcli.options.tokenizing import ShardOptions, TokenizeOptions
from lmcli.results import ShardsResult
from lmcli.stages.api import command
from lmcli.stages.inputs import tokenizer_folder
from lmcli.store.output import Output, check_output
from lmcli.store.workspace import cache_folder


@command(TokenizeOptions)
def tokenize(options: TokenizeOptions) -> Iterator[dict[str, Any]]:
    loaded = Tokenizer.load(tokenizer_folder(options.tokenizer))

    def tokenized(content: str) -> dict[str, Any]:
        ids, offsets = loaded.encode([content])[0]
        return {"tokens": list(map(loaded.token, ids)), "ids": ids, "offsets": list(map(list, offsets))}

    if options.text and (any(options.text) or options.input == "-"):
        for content in options.text:
            yield {"text": content} | tokenized(content)
        return
    # One record at a time, so that a line on a slow pipe is answered at once.
    moved: set[str] = set()
    for record in stream_records(str(options.input), options.reading):
        added = tokenized(record.whole_text)
        names = {name: _free_name(name, record.fields) if name in added else name for name in record.fields}
        for name in sorted(record.fields.keys() & added.keys() - moved):
            moved.add(name)
            events.note(f"The records' own '{name}' is kept as '{names[name]}'.")
        yield {names[name]: value for name, value in record.fields.items()} | added


def _free_name(name: str, fields: dict[str, Any]) -> str:
    return _free_name(f"input_{name}", fields) if name in fields else name


@command(ShardOptions, keeps_data=True)
def tokenize_corpus(options: ShardOptions) -> ShardsResult:
    check_output(options.out, options.overwrite)
    loaded = Tokenizer.load(origin := tokenizer_folder(options.tokenizer))
    sources, cache, address = as_names(options.corpus), cache_folder(options.cache_dir), options.cluster
    if address is not None:
        refuse_pipes(sources)
    opened = Corpus.open(sources, options.corpus_reading, cache)
    manifest = shards_manifest(opened, loaded, sentences=True, hashed=address is None)
    with (
        nullcontext()
        if address is None
        else open_job("tokenize", address, cache, manifest.settings, opened.files, None) as job,
        Output(options.out, "shards", manifest, options.overwrite, origin=origin) as output,
    ):
        write = partial(write_shards_in_parts, job) if job else write_shards
        result = write(opened, loaded, output.folder, output.manifest)
        report_unknown_rate(result["unknown_rate"])
        return cast(ShardsResult, output.finish(result))
