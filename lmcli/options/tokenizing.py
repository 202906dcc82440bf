"""The options of `tokenize-train` and `tokenize`."""

from dataclasses import field
from functools import partial
from typing import Annotated, Literal

from lmcli.options import shared
from lmcli.options.corpus import Cluster
from lmcli.options.fields import Data, Flag
from lmcli.options.shared import argument

flag = partial(Flag, "Tokenizer")


class _FromCorpus(shared.FolderOutput, shared.CorpusReading):
    corpus: Annotated[Data, argument("CORPUS", shared.CORPUS, repeats=True)] = field(kw_only=False)
    cache_dir: shared.CacheDir = None


class TokenizeTrainOptions(_FromCorpus):
    """Learn a tokenizer from a corpus."""

    examples_of_use = ("corpus.txt --vocab 8192",)
    vocab: Annotated[int, flag("N", "The most tokens in the vocabulary.")] = 30000
    kind: Annotated[Literal["bpe", "wordpiece"], flag(None, "Byte-level BPE, or BERT's WordPiece.")] = "bpe"
    lowercase: Annotated[bool, flag(None, "Lower-case the text. Accents stay.")] = False
    strip_accents: Annotated[bool, flag(None, "Drop accents.")] = False
    seed: Annotated[int, flag("N", "Decides which part of a large corpus is sampled.")] = 0


class ShardOptions(_FromCorpus):
    """Write a folder of token shards that serves every objective."""

    tokenizer: shared.Tokenizer = None
    cluster: Cluster = None


class TokenizeOptions(shared.TextReading):
    """Yield each record with its tokens, their ids and their character offsets."""

    input: Annotated[Data, argument("INPUT", shared.INPUT)] = field(default="-", kw_only=False)
    tokenizer: shared.Tokenizer = None
    text: shared.Texts = None
