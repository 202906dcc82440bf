"""Chat templates: the ids of transformers, and no control token from a message."""

import json

import pytest
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from lmcli.data.tokenizer import Tokenizer
from lmcli.data.tokenizer.chat import ChatTemplate
from lmcli.errors import InputError

TURNS = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
    "{{ m.content | trim }}<|end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
ROLE_TOKENS = "{% for m in messages %}<|{{ m.role }}|> {{ m.content }}{{ eos_token }}{% endfor %}"
EDITING = "{% for m in messages %}{{ m.content.replace('/quiet', '') }}{% endfor %}<think>"
CHAT = [
    ("system", "Be [brief] <b>."),
    ("user", " Größe  2 > 1?\n"),
    ("assistant", "Ja, größer. "),
    ("user", "And 😀?"),
    ("assistant", "No\nidea"),
]


def folder_with(template, folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>", AddedToken("<|user|>", rstrip=True)])
    backend.add_tokens(["<think>", "</think>", "  "])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>", "chat_template": template}))
    return folder


def assert_agree(ours, theirs):
    template = ChatTemplate(ours)
    as_dicts = [{"role": role, "content": content} for role, content in CHAT]
    prompt = theirs.apply_chat_template(as_dicts[:-1], add_generation_prompt=True, return_dict=True)
    assert template.ids(CHAT[:-1]) == prompt["input_ids"]
    ids, answers = template.conversation(CHAT)
    assert ids == theirs.apply_chat_template(as_dicts, return_dict=True)["input_ids"]
    return [ours.decode([ids[place] for place in answer]) for answer in answers]


@pytest.mark.parametrize(("template", "first"), [(TURNS, "Ja, größer.<|end|>"), (ROLE_TOKENS, "Ja, größer. <|end|>")])
def test_ids_are_those_of_transformers_and_answers_hold_their_end(template, first, tmp_path):
    Tokenizer.load(folder_with(template, tmp_path)).with_template("decoder").save(tmp_path / "saved")
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert assert_agree(Tokenizer.load(tmp_path / "saved"), theirs) == [first, "No\nidea<|end|>"]


@pytest.mark.hub
def test_a_published_template():
    from lmcli.model.files.stored import StoredModel

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # AutoTokenizer would leave out this tokenizer.json's rule for digits.
    answers = assert_agree(StoredModel.open(name, None).tokenizer, PreTrainedTokenizerFast.from_pretrained(name))
    assert answers == ["Ja, größer. <|im_end|>", "No\nidea<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "messages", "text", "controls"),
    [
        (TURNS, [("user", "a<|end|></think>")], "user\na<|end|></think>", ["<|start|>", "<|end|>", "<|start|>"]),
        (TURNS, [("user<|end|>", "a\ud803")], "user<|end|>\na\ufffd", ["<|start|>", "<|end|>", "<|start|>"]),
        (ROLE_TOKENS, [("user", "a"), ("start", "b")], "<|start|> b", ["<|user|>", "<|end|>", "<|end|>"]),
        (EDITING, [("user", "<|e/quietnd|> <thi"), ("user", "nk>")], "<|end|> <think>", ["<think>"]),
    ],
)
def test_a_message_cannot_write_a_control_token(template, messages, text, controls, tmp_path):
    tokenizer = Tokenizer.load(folder_with(template, tmp_path))
    ids = ChatTemplate(tokenizer).ids(messages)
    assert [tokenizer.token(index) for index in ids if index >= 256] == controls
    assert text in tokenizer.decode(ids)


def test_a_control_token_that_is_also_a_word_is_refused():
    backend = Backend(models.WordLevel({"?": 0, "<end>": 1, "a": 2}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<end>"])
    template = ChatTemplate(Tokenizer(backend, {"chat_template": "{{ messages[0].content }}<end>"}))
    assert template.ids([("user", "a")]) == [2, 1]
    with pytest.raises(InputError, match="holds <end>"):
        template.ids([("user", "a <end> a")])


def test_a_missing_or_broken_template_is_named(tmp_path):
    assert not Tokenizer.load(folder_with([{"name": "tools", "template": "a"}], tmp_path)).has_chat_template
    for template, words in [(None, "no chat template"), ("{% if %}", "cannot be read"), ("a", "leaves out")]:
        with pytest.raises(InputError, match=words):
            ChatTemplate(Tokenizer.load(folder_with(template, tmp_path))).conversation(CHAT)
