"""Made-up rows in the layouts of well-known data sets and tools."""

import json

import pytest

from lmcli.data.readers import stream_records
from lmcli.data.records import ReadOptions
from lmcli.data.tags import Span
from lmcli.errors import InputError

A, B = "the first text {n}", "a second text {n}"


@pytest.mark.parametrize(
    ("name", "header", "row", "is_pair", "options"),
    [
        (
            "mnli.tsv",
            "index\tpromptID\tpairID\tgenre\tsentence1_binary_parse\tsentence2_binary_parse\tsentence1_parse\t"
            "sentence2_parse\tsentence1\tsentence2\tlabel1\tgold_label",
            "{n}\t{n}\t{n}e\tg{y}\t( a {n} )\t( b {n} )\t(S (a {n}) )\t(S (b {n}) )\t" + f"{A}\t{B}" + "\tz\t{y}",
            True,
            {},
        ),
        (
            "qqp.tsv",
            "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate",
            "{n}\t1{n}\t2{n}\t" + f"{A}\t{B}" + "\t{y}",
            True,
            {},
        ),
        ("qnli.tsv", "index\tquestion\tsentence\tlabel", "{n}\t" + f"{A}\t{B}" + "\t{y}", True, {}),
        ("ag.csv", "Class Index,Title,Description", "{y},the first,text {n}", False, {"text_columns": ("2", "3")}),
        ("ag.csv", "", '"{y}","the first","text {n}"', False, {"text_columns": ("2", "3")}),
        ("imdb.csv", "review,sentiment", f'"{A}",' + "{y}", False, {}),
        ("phrases.tsv", "PhraseId\tSentenceId\tPhrase\tSentiment", "{n}\t1\t" + A + "\t{y}", False, {}),
        ("tweets.csv", "id,keyword,location,text,target", "{n},fire,," + A + ",{y}", False, {}),
        ("pandas.csv", "Unnamed: 0,text,label,label_text", "{n}," + A + ",{y},name{y}", False, {}),
        ("amazon.csv", "Id,ProductId,Score,Summary,Text", "{n},B{n},{y},so very good {n}," + A, False, {}),
        ("SMSSpamCollection", "", "{y}\t" + A, False, {}),
        ("emotions", "", A + ";{y}", False, {}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 and "," not in value else "",
)
def test_tables(read, name, header, row, is_pair, options):
    lines = [header, *(row.format(n=n, y=n % 2) for n in range(12))]
    assert [(r.text, r.text_pair, r.label) for r in read("text", "\n".join(lines), name, **options)] == [
        (A.format(n=n), B.format(n=n) if is_pair else None, str(n % 2)) for n in range(12)
    ]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "document",
    [
        {"text": {"0": "a b", "1": "c d"}, "label": {"0": "x", "1": "y"}},
        {"0": {"text": "a b", "label": "x"}, "1": {"text": "c d", "label": "y"}},
        {"columns": ["text", "label"], "index": [0, 1], "data": [["a b", "x"], ["c d", "y"]]},
        {"text": ["a b", "c d"], "label": ["x", "y"]},
    ],
)
def test_data_frames_as_json(labelled, document, indent):
    assert labelled(json.dumps(document, indent=indent), "a.json") == [("a b", "x"), ("c d", "y")]


TEXT = "😀 in St.\nIves"
LABELS = {"start": 5, "end": 13, "text": "St.\\nIves", "labels": ["LOC"]}


def task(*results, text=TEXT, **more):
    annotations = [{"id": 1, "result": [{"type": "any", "value": value} for value in results], **more}]
    return {"id": 9, "annotations": annotations, "data": {"text": text}, "created_at": "2024-01-02"}


@pytest.mark.parametrize(
    "records",
    [
        [task(LABELS), task(text="none")],
        [task(LABELS | {"start": 6, "end": 14}), task(text="none")],
        [{"text": TEXT, "label": [LABELS], "annotation_id": 1}, {"text": "none", "annotation_id": 2}],
        [{"id": 1, "data": TEXT, "label": [[5, 13, "LOC"]]}, {"id": 2, "data": "none", "label": []}],
        [{"text": TEXT, "label": [[5, 13, "LOC"]], "Comments": []}, {"text": "none", "label": [], "Comments": []}],
        [[TEXT, {"entities": [[5, 13, "LOC"]]}], ["none", {"entities": []}]],
    ],
    ids=["Label Studio", "UTF-16 offsets", "JSON-MIN", "older doccano", "doccano", "spaCy"],
)
def test_exported_entities(read, records):
    for content in (records, json.dumps(records, indent=1)):
        found = read("tagged", content, "a.json" if isinstance(content, str) else "a.jsonl")
        assert [(record.text, record.entities) for record in found] == [(TEXT, [Span("LOC", 5, 13)]), ("none", [])]


def test_entities_in_a_cell(read):
    content = 'annotation_id,label,text\n1,"[{""start"":0,""end"":3,""labels"":[""PER""]}]",Ada left\n2,,no one\n'
    assert [record.entities for record in read("tagged", content, "a.csv")] == [[Span("PER", 0, 3)], []]


def test_exported_classes(labelled, write):
    tasks = [task({"choices": ["good"]}, text="a"), task({"choices": ["bad"]}, text="b", was_cancelled=True)]
    assert labelled(json.dumps(tasks), "a.json") == [("a", "good"), ("b", None)]
    streamed = stream_records(write("a.json", json.dumps(tasks)), ReadOptions())
    assert [(record.text, record.fields) for record in streamed] == list(zip("ab", tasks, strict=True))


@pytest.mark.parametrize("depth", [101, 900])
def test_the_limit_on_nesting(labelled, depth):
    def nested(depth):
        return '{"text": "a", "label": 1, "more": ' + "[" * (depth - 1) + "1" + "]" * (depth - 1) + "}"

    assert labelled(nested(100), "a.jsonl") == [("a", "1")]
    with pytest.raises(InputError, match="over 100 levels"):
        labelled(nested(depth), "a.jsonl")
