"""Pretraining onward: the starting score, and new words."""

import shutil

import pytest
import torch
import transformers

import lmcli
from lmcli.data.tokenizer import Tokenizer
from lmcli.data.tokenizer.extension import Extension
from lmcli.errors import InputError
from lmcli.store.hub import locate

LINE = "So ba sobabaso ba, baSoSoba sobabaso 1234 ba.\n"


@pytest.fixture
def corpus(tmp_path):
    (path := tmp_path / "corpus.txt").write_text("\n".join([LINE * 4] * 150))
    return path


def test_the_starting_model_is_scored_once_on_the_same_text(toy, corpus, tmp_path):
    run = {"model": toy["clm"], "dev": corpus, "steps": 6, "lr": 3e-3, "out": tmp_path / "onward"}
    assert lmcli.pretrain("clm", corpus, **run, stop_after="0.001s")["kind"] == "checkpoint"
    result = lmcli.pretrain("clm", corpus, **run, resume=True)
    assert result["starting_metrics"]["loss"] == pytest.approx(
        lmcli.evaluate(corpus, model=toy["clm"])["metrics"]["loss"]
    )
    assert result["metrics"]["loss"] < result["starting_metrics"]["loss"]


@pytest.mark.parametrize(("objective", "peer"), [("mlm", "AutoModelForMaskedLM"), ("clm", "AutoModelForCausalLM")])
def test_the_commonest_missing_word_starts_from_its_pieces(toy, corpus, objective, peer):
    out = lmcli.pretrain(objective, corpus, model=toy[objective], add_tokens=1, steps=1, lr=1e-9)["path"]
    old, new = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (toy[objective], out))
    pieces, (index,) = (own(" sobabaso", add_special_tokens=False)["input_ids"] for own in (old, new))
    assert len(pieces) > 1 and index == len(old) == len(new) - 1
    assert new("So ba, baSoSoba")["input_ids"] == old("So ba, baSoSoba")["input_ids"]
    before, after = (getattr(transformers, peer).from_pretrained(folder) for folder in (toy[objective], out))
    for table in ("get_input_embeddings", "get_output_embeddings"):
        torch.testing.assert_close(
            getattr(after, table)().weight[index], getattr(before, table)().weight[pieces].mean(0)
        )


def test_words_come_from_a_file_and_the_run_resumes(toy, corpus, tmp_path, messages):
    (words := tmp_path / "words.txt").write_text("baSoSoba\n\nba\ntwo words\nbaSoSoba\n")
    run = {"model": toy["clm"], "add_tokens": words, "steps": 2, "out": tmp_path / "onward"}
    lmcli.pretrain("clm", corpus, **run, stop_after="0.001s")
    tokenizer = Tokenizer.load(lmcli.pretrain("clm", corpus, **run, resume=True)["path"])
    assert (
        tokenizer.encode_ids([" baSoSoba"]) == [[Tokenizer.load(toy["clm"]).vocab_size]] == [[tokenizer.vocab_size - 1]]
    )
    assert any("left out 1 line that the tokenizer splits" in text for text in messages)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"add_tokens": 0}, "above zero"),
        ({"add_tokens": 5, "lora": 2}, "Choose one"),
        ({"add_tokens": "no.txt"}, "no.txt"),
    ],
)
def test_what_cannot_be_added_is_refused(toy, corpus, options, words):
    with pytest.raises(InputError, match=words):
        lmcli.pretrain("clm", corpus, model=toy["clm"], **options)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    ["google-bert/bert-base-cased", "openai-community/gpt2", "albert/albert-base-v2", "answerdotai/ModernBERT-base"],
)
def test_quick_a_published_tokenizer_gains_a_word_and_keeps_the_rest(name, tmp_path):
    old, usual = Tokenizer.load(locate(name, weights=False)), "The doctor, who was late, wrote 12 notes."
    extension = Extension(old)
    words = extension.commonest_missing(["the pancreatitis or pancreatitis and 12345678 12345678 the"], 5)
    extension.with_words(words).save(tmp_path)
    theirs, text = transformers.AutoTokenizer.from_pretrained(tmp_path), "a pancreatitis here"
    ids = theirs(text, add_special_tokens=False)["input_ids"]
    assert len(words) == 1 and len(ids) == 3 and ids[1] == old.vocab_size and theirs.decode(ids) == text
    assert theirs(usual)["input_ids"] == old.wrap(old.encode_ids([usual])[0])[0].tolist()
    assert Tokenizer.load(tmp_path).special == old.special


def test_overwrite_replaces_lmclis_generation_settings_and_keeps_a_users(toy, corpus, tmp_path):
    (shutil.copytree(toy["clm"], base := tmp_path / "base") / "generation_config.json").write_text('{"num_beams": 2}')
    run, file = {"steps": 1, "out": tmp_path / "out", "overwrite": True}, tmp_path / "out/generation_config.json"
    lmcli.pretrain("clm", corpus, model=base, **run)
    assert transformers.GenerationConfig.from_pretrained(file.parent).num_beams == 2
    lmcli.pretrain("clm", corpus, model=toy["clm"], **run)
    assert not file.exists()
    file.write_text('{"num_beams": 3}')
    for model in (base, toy["clm"]):
        lmcli.pretrain("clm", corpus, model=model, **run)
        assert file.read_text() == '{"num_beams": 3}'
