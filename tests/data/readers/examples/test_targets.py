"""Texts with targets, and conversations."""

import json

import pytest

from lmcli.data.readers import read_records, records_of, stream_records
from lmcli.data.records import ReadOptions
from lmcli.data.splits import training_splits
from lmcli.errors import InputError
from lmcli.tasks.own_data import content_hash

ASKED = [("system", "Be brief."), ("user", "Hello there"), ("assistant", "Hi"), ("user", "Name a bird")]
OPENAI = [{"role": role, "content": content} for role, content in [*ASKED, ("assistant", "A gull")]]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[own["role"]], "value": own["content"]} for own in OPENAI[1:]]
PARTS = {"role": "user", "content": [{"type": "text", "text": "Name "}, {"type": "text", "text": "a bird"}]}
LANGUAGES = [{"id": 1, "de": "Ein Hund rennt", "en": "A dog runs"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": OPENAI},
        {"messages": [*OPENAI[:3], PARTS, OPENAI[4]]},
        {"messages": json.dumps(OPENAI), "id": "a"},
        {"conversations": SHAREGPT, "system": "Be brief."},
    ],
)
def test_the_last_answer_is_the_target_however_a_chat_is_read(row, write):
    path, options = write("a.jsonl", json.dumps(row)), ReadOptions()
    for shape in (None, "target"):
        for (record,) in (
            read_records(path, shape, options),
            stream_records(path, options, shape=shape),
            records_of([row], options, False, shape),
        ):
            assert (record.messages, record.text, record.target) == (ASKED, "Name a bird", "A gull")


def test_an_open_question_is_answered_but_not_trained_on(write, messages):
    path = write("a.jsonl", json.dumps({"messages": OPENAI[:4]}))
    assert next(stream_records(path, ReadOptions())).messages == ASKED
    (record,) = read_records(path, "target", ReadOptions())
    assert (record.messages, record.target) == (ASKED[:2], "Hi")
    assert "left out what follows the last answer in 1 conversation" in messages[-1]


def test_a_text_beside_a_chat_is_still_what_other_tasks_read():
    (record,) = records_of([{"text": "Own", "messages": OPENAI}], ReadOptions(), False, None)
    assert (record.text, record.messages) == ("Own", None)


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "user", "content": [{"type": "image_url"}]},
        {"role": "assistant", "content": "", "tool_calls": [{}]},
        {"content": "a"},
        "a",
    ],
)
def test_a_turn_that_is_not_text_is_refused(turn, read):
    with pytest.raises(InputError, match="message 2 "):
        read("target", [{"messages": [OPENAI[1], turn, OPENAI[2]]}])


@pytest.mark.parametrize(
    ("content", "name", "text"),
    [
        ([{"instruction": "Say it", "input": "in short", "output": "So be it"}], "a.jsonl", "Say it\n\nin short"),
        ([{"article": "Say it", "highlights": "So be it", "id": "7"}], "a.jsonl", "Say it"),
        ("question,answer\nSay it,So be it\n", "a.csv", "Say it"),
        ("Say it now.\tSo be it\nDo it again.\tIt is done\n", "a.tsv", "Say it now."),
    ],
)
def test_layouts(read, content, name, text):
    first = read("target", content, name)[0]
    assert (first.text, first.target) == (text, "So be it")


def test_the_direction_between_languages_must_be_known(read):
    with pytest.raises(InputError, match="--text-column de --label-column en"):
        read("target", LANGUAGES, "a.jsonl")
    with pytest.raises(InputError, match="--text-column en --label-column fr"):
        read("target", [LANGUAGES[0] | {"fr": "Un chien court"}], "a.jsonl", text_columns=("en",))
    trained = ReadOptions(text_columns=("en",))
    assert read("target", LANGUAGES, "a.jsonl", as_trained=trained)[0].target == "Ein Hund rennt"
    assert read("target", LANGUAGES, "a.jsonl", as_trained=trained, label_column="en")[0].target == "A dog runs"
    assert read("target", [{"text": "a", "target": "b"}], "a.jsonl", as_trained=trained)[0].target == "b"


def test_holdout_and_hash_see_whole_conversations(write):
    def splits(answer):
        openings = ([{"role": "user", "content": f"Chat {at}"}, OPENAI[2]] for at in range(20))
        rows = (turns for own in openings for turns in (own, [*own, OPENAI[3], OPENAI[4] | {"content": answer}]))
        path = write("a.jsonl", "\n".join(json.dumps({"messages": turns}) for turns in rows))
        return training_splits(path, "target", ReadOptions())

    train, dev = splits("A gull")
    assert len(dev.records) == 4
    assert {record.messages[0] for record in train.records}.isdisjoint(record.messages[0] for record in dev.records)
    assert content_hash(dev) != content_hash(splits("A crow")[1])


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"source": "news", "article": "It rained."}, "It rained."),
        ({"source": "news", "document": "It rained."}, "It rained."),
        ({"source": "It rained."}, "It rained."),
        ({"context": "It rained.", "source": "quiz", "question": "Why?"}, "Why?\n\nIt rained."),
    ],
)
def test_the_text_is_all_that_the_answer_depends_on_and_not_its_origin(fields, text, write):
    path = write("a.jsonl", json.dumps(fields | {"target": "Rain"}))
    for read in (read_records(path, "target", ReadOptions()), stream_records(path, ReadOptions(), shape="target")):
        assert [record.text for record in read] == [text]
