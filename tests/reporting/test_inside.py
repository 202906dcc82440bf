"""`report --text` and the merges of `inspect --text`."""

import re

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers

import lmcli
from lmcli.data.packing import TokenSequence
from lmcli.data.tokenizer import Tokenizer
from lmcli.data.tokenizer.merges import MergeTracer
from lmcli.errors import InputError
from lmcli.model.files.folder import load_network
from lmcli.model.tracing import trace
from lmcli.reporting.html.attention import AttentionMap, attention_grid
from lmcli.store.hub import locate
from tests.cli.conftest import on_terminal, terminal  # noqa: F401
from tests.model.oracle import their_model


@pytest.mark.parametrize("family", ["bert", "modernbert", "llama", "albert", "deberta-v2", "t5", "bart"])
def test_weights_and_states_are_transformers(family, tmp_path):
    model = their_model(family, "lm")
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path, attn_implementation="eager")
    ids, written = np.arange(10, 21), np.array([6, 30, 31])
    asked = {"output_attentions": True, "output_hidden_states": True, "input_ids": torch.tensor(ids)[None]}
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            ours = trace(load_network(tmp_path), TokenSequence(written, ids[:0], source=ids))
            out = model(**asked, decoder_input_ids=torch.tensor(written)[None], use_cache=False)
            theirs = {"encoder": out.encoder_attentions, "self": out.decoder_attentions, "cross": out.cross_attentions}
            states = out.encoder_hidden_states
        else:
            ours, out = trace(load_network(tmp_path), TokenSequence(ids, ids[:0])), model(**asked)
            theirs, states = {"self": out.attentions}, out.hidden_states
    assert ours.attention.keys() == theirs.keys()
    for name, layers in theirs.items():
        np.testing.assert_allclose(ours.attention[name], torch.cat(layers), atol=1e-4)
    np.testing.assert_allclose(ours.states[-2], states[-2][0], atol=1e-3)  # their last has the final norm


def test_a_cell_lies_in_its_querys_row():
    weights = np.array([[[[0.0, 0.0, 1.0], [0.25, 0.75, 0.0]]]])
    drawn = attention_grid(AttentionMap("", ["<a>", "b"], ["x", "y", "z"], weights), "m")
    assert dict(re.findall(r'd="M(\d \d)h1v1h-1z" opacity="([\d.]+)"', drawn)) == {
        "2 0": "1.0",
        "0 1": "0.5",
        "1 1": "0.85",
    }
    assert "&lt;a&gt;" in drawn and "50% of its attention goes to “z”" in drawn


def test_a_word_moves_with_the_context_that_the_model_can_see(toy, tmp_path):
    page, texts = tmp_path / "inside.html", ["So ba ba", "So ba"]
    both_ways = lmcli.report(toy["mlm"], text=texts, out=page)["cosines"]
    assert both_ways["so"][0] == 1 > both_ways["so"][-1]
    config = load_network(toy["mlm"]).config
    assert page.read_text().count('type="radio"') == 2 * config.layers * config.attention_heads
    one_way = lmcli.report(toy["clm"], text=texts, word="BA", out=page, overwrite=True)["cosines"]
    assert set(one_way["so"]) == {1} and "The path of “ba”" in page.read_text()


def test_a_word_keeps_its_vowel_signs_and_apostrophes(toy, tmp_path):
    result = lmcli.report(toy["mlm"], text=["हिन्दी don't", "don't, हिन्दी"], out=tmp_path / "inside.html")
    assert set(result["cosines"]) == {"हिन्दी", "don't"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"text": ["So [MASK] ba", "So ba"], "word": "ba"}, "in a text that has a"),
        ({"text": ["So ba", "So"], "word": "ba"}, "They share: so"),
        ({"text": "So", "word": "So"}, "give --text twice"),
        ({"text": "So ba " * 99}, "a --text to draw has 1 to"),
        ({"text": " "}, "one has 0"),
        ({"text": "So", "mistakes": 3}, "--mistakes does not apply"),
    ],
)
def test_what_cannot_be_drawn_is_refused(toy, tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        lmcli.report(toy["mlm"], out=tmp_path / "inside.html", **options)
    assert not (tmp_path / "inside.html").exists()


def test_merges_go_by_their_rank_and_not_from_the_left(tmp_path, on_terminal):  # noqa: F811
    vocabulary = {token: index for index, token in enumerate(["a", "b", "c", "bc", "ab", "abc", "cab"])}
    backend = Backend(models.BPE(vocabulary, [("b", "c"), ("a", "b"), ("a", "bc")], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.save(str(tmp_path / "tokenizer.json"))
    (split,) = lmcli.inspect(tmp_path, text="abcab cab")["texts"]
    steps = [[(step["rank"], " ".join(step["pieces"])) for step in word] for word in split["merges"]]
    assert steps[0] == [(None, "a b c a b"), (1, "a bc a b"), (2, "a bc ab"), (3, "abc ab")]
    assert steps[1] == [(None, "c a b"), (2, "c ab"), (None, "cab")]
    assert ["2", "a", "bc", "[ab]"] in on_terminal("inspect", tmp_path, "--text", "abcab").rows


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "openai-community/openai-gpt", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_quick_a_published_tokenizers_trace_ends_in_its_tokens(name):
    text = "Unbelievably, the naïve 猫 didn't eat 1234 aaaaaaa"
    words = MergeTracer(Tokenizer.load(locate(name, weights=False)))(text)
    assert [piece for steps in words for piece in steps[-1].pieces] == transformers.AutoTokenizer.from_pretrained(
        name
    ).tokenize(text)
