"""The routes of OpenAI's API, with its own client."""

import shutil

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient

import lmcli
from lmcli.tasks.generating.draft import settled_length
from tests.server.conftest import TEXTS

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system turn') }}{% endif %}"
    "{{ eos_token }}{{ m.content }}{% endfor %}{% if add_generation_prompt %} ba{% endif %}"
)
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 4}
MESSAGES = [{"role": "user", "content": "So ba"}]


def client(server):
    """It checks each answer against the API's types."""
    return openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0, _strict_response_validation=True)


def lenient_client(server):
    """Its types allow neither base64 for a vector, nor an unfinished choice of a completion."""
    return openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0)


@pytest.fixture
def chat_model(toy, tmp_path):
    folder = shutil.copytree(toy["clm"], tmp_path / "chat")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def test_embeddings_are_the_same_as_floats_and_as_base64(toy, serving):
    server = serving(toy["mlm"])
    assert [model.id for model in client(server).models.list()] == [server.ok("/info")["model_id"]]
    floats = client(server).embeddings.create(model="any", input=TEXTS, encoding_format="float")
    packed = lenient_client(server).embeddings.create(model="any", input=TEXTS)  # which asks for base64
    for answer in (floats, packed):
        assert [own.index for own in answer.data] == [0, 1, 2, 3]
        vectors = [own.embedding for own in answer.data]
        np.testing.assert_allclose(vectors, server.ok("/embed", {"inputs": TEXTS}), atol=1e-6)
    tokenizer = server.service.model.stored.tokenizer
    assert floats.usage.total_tokens == sum(len(tokenizer.wrap(ids)[0]) for ids in tokenizer.encode_ids(TEXTS))
    short = lenient_client(server).embeddings.create(model="any", input="So", dimensions=8).data[0].embedding
    assert (len(short), np.linalg.norm(short)) == (8, pytest.approx(1))


def test_completions_are_those_of_predict_whole_or_streamed(toy, serving):
    server, model = serving(toy["clm"]), lmcli.load(toy["clm"], max_new_tokens=4, seed=5, temperature=1.5)
    wanted = [own["completion"] for own in model.predict(TEXTS)]
    asked = GREEDY | {"prompt": TEXTS, "seed": 5, "temperature": 1.5}
    whole = client(server).completions.create(**asked)
    assert [choice.text for choice in whole.choices] == wanted
    stream = lenient_client(server).completions.create(**asked, stream=True, stream_options={"include_usage": True})
    *chunks, last = stream
    choices = [chunk.choices[0] for chunk in chunks]
    assert len(choices) > len(TEXTS)
    assert ["".join(own.text for own in choices if own.index == at) for at in range(len(TEXTS))] == wanted
    assert sum(own.finish_reason is not None for own in choices) == len(TEXTS)
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_completion_ends_at_its_length_or_before_a_stop(toy, serving):
    create = lenient_client(serving(toy["clm"])).completions.create
    free = create(prompt="So ba", **GREEDY)
    text = free.choices[0].text
    assert (free.choices[0].finish_reason, free.usage.completion_tokens) == ("length", 4)
    stop = text[2:5]  # which begins within a token
    pieces = [chunk.choices[0] for chunk in create(prompt="So ba", stop=[stop], stream=True, **GREEDY)]
    assert ("".join(own.text for own in pieces), pieces[-1].finish_reason) == (text.partition(stop)[0], "stop")


def test_half_a_character_and_the_start_of_a_stop_are_held_back():
    assert settled_length("caf\ufffd", []) == 3
    assert settled_length("one EN", ["END", "N!"]) == 4
    assert settled_length("one EN.", ["END"]) == 7


def test_choices_differ_and_a_seed_repeats_them(toy, serving):
    create = client(serving(toy["clm"])).completions.create
    asked = GREEDY | {"prompt": "So", "n": 6, "temperature": 2}
    first, again, other = ([own.text for own in create(**asked, seed=seed).choices] for seed in (1, 1, -1))
    assert first == again != other
    assert len(set(first)) > 1


def test_chat_follows_the_template(chat_model, serving):
    server = serving(chat_model)
    create = client(server).chat.completions.create
    whole = create(messages=MESSAGES, **GREEDY)
    wanted = whole.choices[0].message.content
    assert wanted.strip()
    assert whole.usage.prompt_tokens == 1 + len(server.service.model.stored.tokenizer.encode_ids(["So ba ba"])[0])
    parts = [{"role": "user", "content": [{"type": "text", "text": "So ba"}]}]
    deltas = [chunk.choices[0].delta for chunk in create(messages=parts, stream=True, **GREEDY)]
    assert (deltas[0].role, "".join(delta.content for delta in deltas)) == ("assistant", wanted)
    chunks = InferenceClient(server.url, token="unused").chat_completion(
        MESSAGES, temperature=0, max_tokens=4, stream=True
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == wanted
    with pytest.raises(openai.UnprocessableEntityError, match="no system turn"):
        create(messages=[{"role": "system", "content": "So"}], **GREEDY)


def test_the_servers_system_message_opens_a_chat(chat_model, serving):
    with pytest.raises(openai.UnprocessableEntityError, match="no system turn"):
        client(serving(chat_model, system="So")).chat.completions.create(messages=MESSAGES, **GREEDY)


def test_a_template_cannot_change_what_it_is_given(chat_model, serving):
    (chat_model / "chat_template.jinja").write_text("{{ messages.pop() }}")
    with pytest.raises(openai.UnprocessableEntityError, match="unsafe"):
        client(serving(chat_model)).chat.completions.create(messages=MESSAGES, **GREEDY)


def test_what_cannot_be_honoured_is_refused(toy, serving):
    api = client(serving(toy["clm"]))
    assert api.completions.create(prompt="So", frequency_penalty=0, best_of=1, user="me", **GREEDY).choices
    for changes, words in [
        ({"frequency_penalty": 1}, "does not support 'frequency_penalty'"),
        ({"max_tokens": 10**6}, "may have 50 tokens"),
        ({"prompt": "So ba " * 40}, "the model reads 1 to 32"),
    ]:
        with pytest.raises(openai.UnprocessableEntityError, match=words) as caught:
            api.completions.create(**GREEDY | {"prompt": "So"} | changes)
        assert caught.value.type == "invalid_request_error"
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        api.chat.completions.create(messages=MESSAGES, **GREEDY)
    with pytest.raises(openai.BadRequestError, match="is an encoder"):
        client(serving(toy["mlm"])).completions.create(prompt="So", **GREEDY)
