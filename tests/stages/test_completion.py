"""The flags of generation, as `predict` takes them."""

import json
import shutil

import pytest
import torch
import transformers

import lmcli
from lmcli.errors import InputError
from tests.cli.conftest import on_terminal, terminal  # noqa: F401

GREEDY = {"temperature": 0, "max_new_tokens": 8}
TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}ba"


def completion(model, text="So ba", **options):
    return lmcli.load(model, **options).predict(text)["completion"]


@pytest.fixture
def copy(toy, tmp_path):
    return shutil.copytree(toy["clm"], tmp_path / "copy")


@pytest.fixture
def chat_model(copy):
    (copy / "chat_template.jinja").write_text(TEMPLATE)
    return copy


def test_a_decoder_samples_as_it_did_unless_it_is_told_to_search(copy):
    (copy / "generation_config.json").write_text('{"num_beams": 4, "temperature": 0.1, "max_new_tokens": 3}')
    decoding = lmcli.load(copy).predictor.decoding
    assert (decoding.max_new_tokens, decoding.temperature, decoding.beams) == (50, 0.8, 1)
    assert {lmcli.load(copy, beams=beams).predictor.decoding.temperature for beams in (1, 3)} == {0}
    assert lmcli.load(copy, min_new_tokens=70).predictor.decoding.max_new_tokens == 70


def test_an_end_token_of_the_generation_config_ends_the_text(copy):
    tokenizer = transformers.AutoTokenizer.from_pretrained(copy)
    free = completion(copy, **GREEDY)
    first = tokenizer(free, add_special_tokens=False)["input_ids"][0]
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokenizer.eos_token_id, first]}))
    assert free and completion(copy, **GREEDY) == ""
    assert completion(copy, **GREEDY, min_new_tokens=2) not in ("", free)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_stop_string_ends_the_text_before_it(toy, beams):
    free = completion(toy["clm"], **GREEDY, beams=beams, min_new_tokens=8)
    stop = free[3:6]
    stopped = completion(toy["clm"], **GREEDY, beams=beams, min_new_tokens=8, stop=["never said", stop])
    assert stop not in stopped
    assert beams > 1 or stopped == free[: free.index(stop)]


def test_top_gives_the_next_tokens_probabilities(toy):
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy["clm"])
    peer = transformers.AutoModelForCausalLM.from_pretrained(toy["clm"])
    with torch.no_grad():
        best = peer(**tokenizer("So ba", return_tensors="pt")).logits[0, -1].softmax(0).topk(3)
    answer = lmcli.load(toy["clm"], top=3, **GREEDY).predict(["So", "So ba"])[1]
    assert [own["score"] for own in answer["candidates"]] == pytest.approx(best.values.tolist(), abs=1e-5)
    assert answer["completion"].startswith(answer["candidates"][0]["token"])


def test_chat_and_messages_follow_the_template(toy, chat_model, messages):
    def wanted(text):
        return {"completion": completion(toy["clm"], text, **GREEDY)}

    asked = {"messages": [{"role": "user", "content": "So"}]}
    assert lmcli.load(chat_model, chat=True, **GREEDY).predict("So") == wanted("So ba")
    assert lmcli.load(chat_model, system="ba ba", **GREEDY).predict(asked) == wanted("ba ba So ba")
    assert not any("--chat" in text for text in messages)
    model = lmcli.load(chat_model, **GREEDY)
    assert model.predict([asked, {"text": "So"}, asked]) == [wanted("So ba"), wanted("So"), wanted("So ba")]
    model.predict("So")
    assert sum("add --chat" in text for text in messages) == 1


def test_a_chat_reads_the_whole_question(chat_model):
    model = lmcli.load(chat_model, chat=True, top=1, **GREEDY)
    assert model.predict({"instruction": "So", "input": "ba"}) == model.predict("So\n\nba") != model.predict("ba")
    assert model.predict({"prompt": "ba", "messages": [{"role": "user", "content": "So"}]}) == model.predict("So")


def test_perplexity_takes_no_flag_of_generation(toy):
    with pytest.raises(InputError, match=r"--beams does not apply\. Add --task seq2seq"):
        lmcli.evaluate(model=toy["clm"], beams=2)


def test_a_chat_that_does_not_fit_is_refused_and_never_cut(chat_model):
    with pytest.raises(InputError, match="tokens as a chat, and the model reads"):
        completion(chat_model, "So ba " * 200, chat=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"chat": True}, "has no chat template"),
        ({"beams": 2, "top_p": 0.5}, "choose one"),
        ({"min_new_tokens": 9, "max_new_tokens": 8}, "is over --max-new-tokens"),
        ({"stop": ""}, "not empty"),
        ({"task": "embed", "beams": 2}, "--beams belongs to"),
    ],
)
def test_what_makes_no_sense_is_refused(toy, options, words):
    with pytest.raises(InputError, match=words):
        lmcli.load(toy["clm"], **options)


def test_a_terminal_gets_one_text_as_it_is_written(toy, on_terminal):  # noqa: F811
    wanted = completion(toy["clm"], **GREEDY, min_new_tokens=8)
    flags = ["-q", "-m", toy["clm"], "--temperature", 0, "--max-new-tokens", 8, "--min-new-tokens", 8]
    screen = on_terminal("predict", *flags, "--text", "So ba")
    assert screen.text == f"So ba▸{wanted}\n"
    assert screen.raw.count("\x1b[36m") == 8  # a piece for each token
    assert on_terminal("predict", *flags, "--text", "So ba", "--text", "So ba").text == screen.text * 2
