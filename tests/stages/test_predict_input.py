"""Questions and options given as flags, and what `answer_records` adds to an answer."""

import pytest

import lmcli
from lmcli.errors import InputError
from lmcli.stages.predict import answer_records
from tests.toy import write_questions, write_records, write_tagged_words


@pytest.fixture(scope="module")
def reader(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    return lmcli.finetune("qa", write_questions(folder / "qa.jsonl", 20), model=toy["mlm"], steps=1, out=folder / "m")[
        "path"
    ]


@pytest.mark.parametrize(
    ("texts", "questions", "pairs"),
    [("ab", "x", ["ax", "bx"]), ("a", "xy", ["ax", "ay"]), ("ab", "xy", ["ax", "by"])],
)
def test_typed_questions_pair_with_typed_texts(reader, texts, questions, pairs):
    lines = list(lmcli.predict(model=reader, text=list(texts), question=list(questions)))
    assert [line["context"] + line["question"] for line in lines] == pairs
    assert [line["prediction"]["answer"] for line in lines] == [pair[0] for pair in pairs]


def test_a_typed_question_or_options_hold_for_each_line_of_a_file(toy, reader, tmp_path):
    (data := tmp_path / "lines.txt").write_text("ba\n\nko\n")
    lines = list(lmcli.predict(data, model=reader, question="So"))
    assert [line["prediction"] and line["prediction"]["answer"] for line in lines] == ["ba", None, "ko"]
    lines = list(lmcli.predict(data, model=toy["clm"], choice=["ba ba", "ko ko"]))
    typed = lmcli.predict(model=toy["clm"], text=["ba", "", "ko"], choice=["ba ba", "ko ko"])
    assert lines[1]["prediction"] is None
    for line, alone in zip(lines[::2], list(typed)[::2], strict=True):
        assert line["choices"] == alone["choices"]
        assert line["prediction"]["scores"] == pytest.approx(alone["prediction"]["scores"], abs=1e-4)
    with pytest.raises(InputError, match="line 1: has no question"):
        list(lmcli.predict(data, model=reader))
    with pytest.raises(InputError, match="line 1: has its own 'question'"):
        list(lmcli.predict(write_questions(tmp_path / "qa.jsonl", 2), model=reader, question="So"))


def test_options_alone_are_not_an_empty_record(toy):
    (line,) = lmcli.predict(model=toy["clm"], text="", choice=["ba So So", "So ba ba"])
    assert line["prediction"]["index"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"text": ["a", "b"], "question": ["x", "y", "z"]}, "one for each --text"),
        ({"text": "a", "choice": ["x"]}, "at least twice"),
        ({"text": "a", "choice": ["x", " "]}, "cannot be empty"),
        ({"text": "a", "question": "x"}, "--question belongs to qa"),
        ({"text": "a", "min_score": 0.5}, "--min-score belongs to"),
    ],
)
def test_flags_that_do_not_fit_are_refused(toy, options, cause):
    with pytest.raises(InputError, match=cause):
        list(lmcli.predict(model=toy["clm"], **options))


@pytest.mark.parametrize("procs", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_entities_come_with_the_words_and_their_gold_tags(toy, tmp_path, procs):
    records = [
        {"tokens": ["So", "b.a", "ko"], "tags": ["O", "I-PER", "I-PER"]},
        {"text": "So  ba ko!", "entities": [{"type": "PER", "start": 4, "end": 9}]},
        {"text": "So mi"},
    ]
    found = [
        ([answer.seen["text"][start:end] for start, end in answer.words], answer.tags)
        for answer in answer_records(write_records(tmp_path / "data.jsonl", records), model=toy["ner"], procs=procs)
    ]
    assert found == [
        (["So", "b.a", "ko"], ["O", "B-PER", "I-PER"]),
        (["So", "ba", "ko", "!"], ["O", "B-PER", "I-PER", "O"]),
        (["So", "mi"], None),
    ]


def test_tags_come_with_the_words_and_their_gold_tags(toy, tmp_path):
    data = write_tagged_words(tmp_path / "words.jsonl", 10)
    answer = next(answer_records(data, model=lmcli.finetune("tag", data, model=toy["mlm"], steps=1)["path"]))
    assert [answer.seen["text"][start:end] for start, end in answer.words] == answer.output["tokens"]
    assert (answer.task, answer.tags) == ("tag", answer.output["tags"])
