"""Published models write what they write under transformers, from real texts of many lengths in one batch."""

import gzip

import numpy as np
import pytest
import torch
import transformers

import lmcli
from lmcli.model.generation.batch import Request, generate

pytestmark = pytest.mark.hub
ASKED = [
    "translate English to German: The house is wonderful.",
    "translate English to French: After the storm, the fishermen mended their nets and waited for the tide.",
    "summarize: The council met on Tuesday to discuss the bridge. It has been closed since March, and the repairs "
    "will cost two million pounds. Residents say that the detour adds an hour to their day.",
    "Is the sky blue?",
]


def assert_same_tokens(name, texts, beams=None):
    """With no `beams`, both sides search as the model declares."""
    model = lmcli.load(name, beams=beams)
    writer, tokenizer = model.predictor.completion, transformers.AutoTokenizer.from_pretrained(name)
    requests = [Request(np.array(ids), writer.decoding.max_new_tokens) for ids in tokenizer(texts)["input_ids"]]
    generate(model.stored.network, requests, writer.decoding, writer.max_length)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    settings = {"max_new_tokens": writer.decoding.max_new_tokens} | ({"num_beams": beams} if beams else {})
    theirs = peer.generate(**tokenizer(texts, padding=True, return_tensors="pt"), **settings)[:, 1:].tolist()
    end = tokenizer.eos_token_id
    assert [request.tokens for request in requests] == [ids[: [*ids, end].index(end)] for ids in theirs]
    completions = [answer["completion"] for answer in model.predict(texts[:2])]
    assert completions == tokenizer.batch_decode(theirs[:2], skip_special_tokens=True)


def test_quick_translation():
    assert_same_tokens("google-t5/t5-small", ASKED, beams=2)


@pytest.mark.slow
@pytest.mark.real_data
@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5_translates_token_for_token(name, beams, real_data):
    with gzip.open(real_data / "multi30k/val.en.gz", "rt", encoding="utf-8") as file:
        sentences = [f"translate English to German: {line.strip()}" for line in file][:28]
    assert_same_tokens(name, ASKED + sentences, beams)


@pytest.mark.slow
@pytest.mark.real_data
@pytest.mark.parametrize("beams", [1, None])
def test_bart_summarises_token_for_token(beams, real_data):
    lines = (real_data / "wikitext-2-raw/wiki.test.raw").read_text(encoding="utf-8").splitlines()
    assert_same_tokens("facebook/bart-large-cnn", [line.strip() for line in lines if len(line) > 600][:3], beams)


def test_quick_chat_equals_transformers():
    name, messages = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [{"role": "user", "content": "What is the capital of France?"}],
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = peer.generate(**given, max_new_tokens=12, do_sample=False)[0, given["input_ids"].shape[1] :]
    model = lmcli.load(name, temperature=0, max_new_tokens=12)
    expected = {"completion": tokenizer.decode(ids, skip_special_tokens=True)}
    assert "Paris" in expected["completion"]
    assert (
        model.predict({"messages": messages})
        == model.with_options(chat=True).predict(messages[0]["content"])
        == expected
    )
