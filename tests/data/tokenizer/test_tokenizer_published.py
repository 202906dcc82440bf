"""Published tokenizers against AutoTokenizer."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from lmcli.data.corpora import documents
from lmcli.data.tokenizer import Tokenizer

pytestmark = pytest.mark.hub

WITH_BARE_VOCABULARY = [
    "google-bert/bert-base-cased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "openai-community/gpt2",
    "openai-community/openai-gpt",
    "sentence-transformers/all-mpnet-base-v2",
]
NAMES = [
    *WITH_BARE_VOCABULARY,
    "dslim/bert-base-NER",
    "sentence-transformers/all-MiniLM-L6-v2",
    "FacebookAI/xlm-roberta-base",
    "albert/albert-base-v2",
    "answerdotai/ModernBERT-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "facebook/bart-large-cnn",
]
FILES = ["config.json", "tokenizer*.json", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template.jinja"]
TEXTS = [
    "Zyxwell didn't pay $1,234.50 at the Café   Müller.",
    " leading, trailing \n\n\tand  inner spaces ",
    "东京タワー हिन्दी ภาษาไทย 😀 cafe\u0301 \u200b ﬁn",
    "long " * 300,
]


def download(name):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=FILES))


def assert_agree(ours, folder):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(folder)
    encoded = ours.encode_ids(TEXTS)
    assert [ours.wrap(ids)[0].tolist() for ids in encoded] == theirs(TEXTS)["input_ids"]
    ids, segments = ours.wrap(*encoded[:2])
    # ALBERT was trained with segments, which transformers 5 gives only when asked.
    pair = theirs(*TEXTS[:2], return_token_type_ids='"albert"' in (folder / "config.json").read_text() or None)
    assert ids.tolist() == pair["input_ids"]
    # DistilBERT is handed BERT's segments, and has no embeddings for them.
    has_segments = "token_type_ids" in pair and "distilbert" not in (folder / "config.json").read_text()
    assert segments.tolist() == (pair["token_type_ids"] if has_segments else [0] * len(ids))
    assert ours.special._asdict() == {role: getattr(theirs, f"{role}_token_id") for role in ours.special._fields}
    assert ours.vocab_size == len(theirs)
    return theirs


@pytest.mark.parametrize("name", NAMES)
def test_ids_agree_as_published_and_as_saved(name, tmp_path):
    folder = download(name)
    ours = Tokenizer.load(folder)
    published = assert_agree(ours, folder)
    if ours.special.mask is None and "t5" not in name:
        ours = ours.with_template("decoder")
    ours.save(tmp_path)
    shutil.copy(folder / "config.json", tmp_path)
    assert assert_agree(ours, tmp_path).chat_template == published.chat_template
    assert Tokenizer.load(tmp_path).fingerprint == ours.fingerprint


@pytest.mark.parametrize("name", WITH_BARE_VOCABULARY)
def test_ids_agree_without_tokenizer_json(name, tmp_path):
    folder = download(name)
    shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer.json"))
    assert_agree(Tokenizer.load(tmp_path / "bare"), folder)


@pytest.mark.parametrize("name", NAMES)
def test_text_handling_holds_for_every_family(name, monkeypatch):
    tokenizer = Tokenizer.load(download(name))
    typed = " ".join(map(tokenizer.token, tokenizer.special_ids))
    unspellable = {tokenizer.special.unk} if "t5" in name or "albert" in name else set()  # they have no <
    assert set(tokenizer.encode_ids([typed])[0]) & set(tokenizer.special_ids) == unspellable

    words = ["Zyxwell", "unpronounceably", "saw", "Kyrgyzstan"]
    ids, first_pieces = tokenizer.encode_words([words])[0]
    starts = tokenizer.word_starts.find(np.array(ids), tokenizer.separator_id)
    assert len(ids) > len(words)
    assert [0, *np.flatnonzero(starts[1:]) + 1] == first_pieces

    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 16)
    text = "\n".join(TEXTS * 3)
    pieces = [piece for piece, _ in documents.text_pieces(text)]
    assert len(pieces) > 50
    assert [index for ids in tokenizer.encode_ids(pieces) for index in ids] == tokenizer.encode_ids([text])[0]

    if tokenizer.special.mask is not None:
        before, after = tokenizer.encode_ids(["It is", " here"])
        assert tokenizer.encode_masked("It is [MASK] here") == [*before, tokenizer.special.mask, *after]
