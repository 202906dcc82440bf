"""A text file into token shards, against the tokenizers library alone on lines that are already in memory."""

from functools import partial

import tokenizers

import lmcli
from tests.benchmarks.harness import OWN, data_path, show, take_turns

# No text comes twice, which would flatter every cache of words.
TEXTS = (
    *("wikitext-103-head/wiki.train.tokens", "wikitext-2-raw/wiki.valid.raw", "wikitext-2-raw/wiki.test.raw"),
    "tinyshakespeare/input.txt",
)


def bare_run(tokenizer_folder, corpus, method):
    encode = getattr(tokenizers.Tokenizer.from_file(f"{tokenizer_folder}/tokenizer.json"), method)
    lines = corpus.read_text().splitlines(keepends=True)

    def turn():
        batches = (lines[start : start + 1000] for start in range(0, len(lines), 1000))
        return sum(len(encoding) for batch in batches for encoding in encode(batch, add_special_tokens=False))

    return turn


def own_run(tokenizer_folder, corpus, out):
    tokenize = lmcli.tokenize_corpus
    return lambda: tokenize(corpus, tokenizer=tokenizer_folder, out=out, overwrite=True, documents="file")["tokens"]


def run(folder, options):
    tokenizer = lmcli.tokenize_train([data_path(TEXTS[0])], vocab=8192, out=folder / "tokenizer")["path"]
    corpus = folder / "corpus.txt"
    corpus.write_bytes(b"".join(data_path(name).read_bytes() for name in TEXTS))
    contestants = {name: partial(bare_run, tokenizer, corpus, name) for name in ("encode_batch", "encode_batch_fast")}
    results = take_turns(
        contestants | {OWN: partial(own_run, tokenizer, corpus, folder / "shards")}, options.repeats or 3
    )
    show(f"Tokenizing {corpus.stat().st_size / 1e6:.0f} MB", results, "{:,} tokens".format)
