"""`pretrain --add-tokens`: which words a trained model's tokenizer gains. No torch."""

import re
from pathlib import Path

from lmcli import events
from lmcli.data.corpora.corpus import Corpus
from lmcli.data.readers import stream_records
from lmcli.data.readers.columns import listed
from lmcli.data.readers.source import counted
from lmcli.data.records import CorpusOptions, ReadOptions
from lmcli.data.tokenizer import Tokenizer
from lmcli.data.tokenizer.extension import Extension
from lmcli.errors import InputError
from lmcli.options.fields import parse_count
from lmcli.stages.train.pretrain_inputs import is_shards


def words_to_add(
    asked: str, tokenizer: Tokenizer, sources: list[str], reading: CorpusOptions, cache: Path
) -> tuple[list[str], list[str]]:
    """And the corpus's sources, among which a pipe is now its copy."""
    if is_shards(sources):
        raise InputError("is already tokenized, without the words of --add-tokens. Name the text itself.", sources[0])
    extension = Extension(tokenizer)
    if re.fullmatch(r"-?\d+k?", asked):
        if int(asked.removesuffix("k")) < 1:
            raise InputError(f"--add-tokens takes a count above zero or a file, not {asked}.")
        with events.only_progress():  # tokenizing it will say the same
            corpus = Corpus.open(sources, reading, cache)
            words = extension.commonest_missing(
                (text for text, _ in corpus.pieces()), parse_count(asked, "--add-tokens")
            )
        sources = corpus.sources
    else:
        entries = (record.whole_text.strip() for record in stream_records(asked, ReadOptions(input_format="text")))
        words, split = extension.missing_of(filter(None, entries))
        if split:
            events.warn(f"{asked}: left out {counted(len(split), 'line')} that the tokenizer splits: {listed(split)}.")
    if words:
        events.note(f"Adding {counted(len(words), 'word')} to the tokenizer: {listed(map(extension.spelled, words))}.")
    else:
        events.warn("--add-tokens found no word that the tokenizer lacks.")
    return words, sources
