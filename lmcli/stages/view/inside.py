"""`lmcli report MODEL --text`: run a model on a few texts, and draw what happens in it."""

import re
import unicodedata
from pathlib import Path

import numpy as np

from lmcli import events
from lmcli.data.packing import TokenSequence
from lmcli.errors import InputError
from lmcli.model.files.stored import StoredModel
from lmcli.model.generation.batch import generate
from lmcli.model.tracing import trace
from lmcli.options.fields import as_names
from lmcli.options.viewing import ReportOptions
from lmcli.reporting.html.attention import AttentionMap
from lmcli.reporting.html.inside import Reading, inside_page, similarities
from lmcli.results import ReportResult
from lmcli.stages.inputs import model_files, newest_model
from lmcli.store.single_file import OutputFile
from lmcli.tasks.embedding.embed import unit_vectors
from lmcli.tasks.generating.completion import Completion, with_start

_MOST_TOKENS = 64
_ANSWER_TOKENS = 24


def _shown(model: StoredModel, ids: np.ndarray) -> list[str]:
    texts = ((index, model.tokenizer.decode([index])) for index in ids.tolist())
    return [text if text and "\ufffd" not in text else model.tokenizer.token(index) for index, text in texts]


def _answer(model: StoredModel, source: np.ndarray) -> np.ndarray:
    """What an encoder-decoder's decoder reads: its greedy answer, or for a classifier the text, one token behind."""
    written = source[:-1].tolist()
    if "lm" in model.config.heads:
        writer = Completion.with_defaults(
            model.tokenizer, model.context, model.config, min(_ANSWER_TOKENS, model.context - 1)
        )
        draft = writer.draft(source, writer.decoding.max_new_tokens, None)
        generate(model.network, [draft], writer.decoding, model.context)
        written = draft.tokens
    return np.array([model.config.decoder_start, *written])


def _word_spans(text: str) -> list[tuple[int, int]]:
    """A word keeps its vowel signs, as in Hindi, and the apostrophes inside it."""
    plain = "".join("a" if unicodedata.category(character)[0] == "M" else character for character in text)
    return [word.span() for word in re.finditer(r"\w+(?:['\u2019]\w+)*", plain)]


def _reading(model: StoredModel, text: str) -> Reading:
    tokenizer, kind = model.tokenizer, model.config.kind
    ((plain, offsets),) = tokenizer.encode([text])
    if "[MASK]" in text and tokenizer.special.mask is not None:
        plain, offsets = tokenizer.encode_masked(text), []
    plain = plain if text.strip() else []
    ids = with_start(tokenizer, plain) if kind == "decoder" else tokenizer.wrap(plain)[0]
    if len(ids) > (most := min(_MOST_TOKENS, model.context)) or not plain:
        raise InputError(f"a --text to draw has 1 to {most} tokens, and one has {len(ids) if plain else 0:,}.")
    tokens = _shown(model, ids)
    if kind == "encoder-decoder":
        answer = _answer(model, ids)
        traced, written = trace(model.network, TokenSequence(answer, answer[:0], source=ids)), _shown(model, answer)
        maps = [
            AttentionMap("The encoder", tokens, tokens, traced.attention["encoder"]),
            AttentionMap("The decoder, on its own text", written, written, traced.attention["self"]),
            AttentionMap("The decoder, on the encoder's text", written, tokens, traced.attention["cross"]),
        ]
    else:
        traced = trace(model.network, TokenSequence(ids, ids[:0]))
        maps = [AttentionMap(f"The {kind}", tokens, tokens, traced.attention["self"])]
    words: dict[str, np.ndarray] = {}
    for first, last in _word_spans(text):
        pieces = [at for at, (start, end) in enumerate(offsets) if start < last and end > first]
        if pieces:
            vectors = traced.states[:, np.array(pieces) + tokenizer.prefix_length].mean(axis=1)
            words.setdefault(text[first:last].casefold(), unit_vectors(vectors))
    return Reading(text, maps, words)


def look_inside(options: ReportOptions) -> ReportResult:
    model = StoredModel.open(next(iter(as_names(options.runs)), None) or newest_model())
    file = OutputFile(out := Path(options.out), options.overwrite, model_files(model.folder, None))
    readings = [_reading(model, text) for text in as_names(options.text)]
    cosines = similarities(*readings[:2]) if readings[1:] else {}
    word = options.word.casefold() if options.word else next(iter(cosines), None)
    if options.word and any("[MASK]" in reading.text and not reading.words for reading in readings[:2]):
        raise InputError("--word cannot be followed in a text that has a [MASK]. Leave out one of the two.")
    if word is not None and word not in cosines:
        shared = f"They share: {', '.join(cosines)}." if cosines else "They share none."
        raise InputError(f"--word '{options.word}' is not a word of both the first and the second --text. {shared}")
    if readings[1:] and word is None:
        events.note("The first two texts share no word, so only attention is drawn.")
    with file.writing() as aside:
        aside.write_text(inside_page(model.name, readings, cosines, word), "utf-8")
    result: ReportResult = {"kind": "report", "path": str(out), "runs": 0}
    if cosines:
        result["cosines"] = {word: [round(value, 4) for value in own.tolist()] for word, own in cosines.items()}
    return result
