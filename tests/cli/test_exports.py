"""predict's CSV and CoNLL."""

import csv
import io
import json

import pytest
from seqeval.metrics import f1_score

import lmcli
from lmcli.cli.exports import conll_sentences, csv_cell, csv_lines, entity_tags
from lmcli.errors import InputError
from lmcli.stages.predict import Answered
from tests.cli.test_shell import invoke
from tests.toy import write_entities


def parsed(text):
    return list(csv.reader(io.StringIO(text, newline="")))


@pytest.mark.parametrize("text", ["=1+1", "+cmd|a", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "-", "- item", "-1\n=2"])
def test_a_formula_stays_text(text):
    assert parsed(csv_cell(text)) == [["'" + text]]


@pytest.mark.parametrize(
    "value", [-1, -0.5, -1e-07, "-1", "+1", "-3.25", "-3,25", "-.5", "-1e-05", "-12%", "a=b", "007"]
)
def test_numbers_and_plain_text_stay_as_they_are(value):
    assert parsed(csv_cell(value)) == [[str(value)]]


def test_separators_quotes_and_line_breaks_survive():
    texts = ['a,"b"', "a\nb", "a\rb", "a;=1", "é"]
    lines = csv_lines(iter({"=text": text, "p": {"v": [text]}} for text in texts), "p", 1, False)
    header, *rows = parsed("".join(lines))
    assert header == ["'=text", "p_v"]
    assert [(text, json.loads(answer)) for text, answer in rows] == [(text, [text]) for text in texts]


def test_the_header_waits_for_an_answer_and_no_longer():
    records = iter([{"p": None}, {"text": "a", "p": {"label": "x"}}, {"text": "b", "p": {"label": "y"}}])
    lines = csv_lines(records, "p", 1, False)
    assert [next(lines), next(lines)] == ["text,p_label\n,\n", "a,x\n"]
    assert next(records)["text"] == "b"


def test_a_late_field_is_a_column_or_is_reported(messages):
    records = [{"text": "a", "p": {"v": 1}}, {"text": "b", "id": 7, "p": {"v": 2}}]
    assert "".join(csv_lines(iter(records), "p", 10, False)) == "text,id,p_v\na,,1\nb,7,2\n"
    assert not messages
    assert "".join(csv_lines(iter(records), "p", 1, False)) == "text,p_v\na,1\nb,2\n"
    assert "'id'" in messages[0]


def test_a_column_is_never_overwritten():
    with pytest.raises(InputError, match=r"'p_label'.*--output-key"):
        list(csv_lines(iter([{"p_label": "old", "p": {"label": "new"}}]), "p", 1, False))


def test_csv_has_the_columns_of_the_input_and_then_the_answer(toy, tmp_path):
    (data := tmp_path / "in.csv").write_text('id,text\n-1,So ko ze\n2,"=So, ba ra"\n')
    arguments = ["predict", data, "-m", toy["classify"]]
    header, *rows = parsed(invoke(*arguments, "--output-format", "csv").stdout)
    assert header == ["id", "text", "prediction_label", "prediction_score"]
    assert [row[:2] for row in rows] == [["-1", "So ko ze"], ["2", "'=So, ba ra"]]
    answers = [record["prediction"] for record in lmcli.predict(data, model=toy["classify"])]
    assert [{"label": label, "score": float(score)} for _, _, label, score in rows] == answers
    written = invoke(*arguments, "--output-format", "csv", "-o", tmp_path / "out.csv")
    assert json.loads(written.stdout)["records"] == 2
    assert parsed((tmp_path / "out.csv").read_text()) == [header, *rows]


def test_a_malformed_record_stops_csv_after_the_rows_before_it_or_gets_an_error_cell(toy, tmp_path):
    (data := tmp_path / "in.jsonl").write_text('{"text": "So ko"}\n{"text": \n{"text": "So ba"}\n')
    arguments = ["predict", data, "-m", toy["classify"], "--output-format", "csv"]
    stopped = invoke(*arguments)
    assert (stopped.exit_code, len(parsed(stopped.stdout))) == (2, 2)
    header, *rows = parsed(invoke(*arguments, "--on-error", "keep").stdout)
    assert header[-1] == "error"
    assert ["line 2" in row[-1] for row in rows] == [False, True, False]


def test_a_csv_suffix_alone_keeps_json_lines_and_says_so(toy, tmp_path):
    run = invoke("predict", "--text", "So ko", "-m", toy["classify"], "-o", tmp_path / "out.csv")
    assert json.loads((tmp_path / "out.csv").read_text())["text"] == "So ko"
    assert "--output-format csv" in run.stderr


def test_neighbouring_entities_of_one_type_stay_two():
    entities = [{"type": "A", "start": 0, "end": 3}, {"type": "A", "start": 4, "end": 5}]
    assert entity_tags(entities, [(0, 1), (2, 3), (4, 5), (6, 7)]) == ["B-A", "I-A", "B-A", "O"]


def test_conll_scores_as_eval_does(toy, tmp_path):
    data = write_entities(tmp_path / "data.conll", count=30, seed=5)
    data.write_text(data.read_text().replace("mi B-LOC", "mi B-PER", 4))  # so that the score is not simply 1
    output = invoke("predict", data, "-m", toy["ner"], "--output-format", "conll").stdout
    sentences = [[line.split(" ") for line in block.splitlines()] for block in output.strip().split("\n\n")]
    assert [" ".join(cells[:2]) for lines in sentences for cells in lines] == [
        *filter(None, data.read_text().split("\n"))
    ]
    gold, predicted = ([[cells[column] for cells in lines] for lines in sentences] for column in (1, 2))
    assert 0.5 < f1_score(gold, predicted) == pytest.approx(lmcli.evaluate(data, model=toy["ner"])["metrics"]["f1"])
    assert gold != predicted


def test_conll_of_raw_text_has_no_gold_column(toy):
    output = invoke("predict", "-m", toy["ner"], "--text", "So ze ba ko", "--output-format", "conll").stdout
    assert output == "So O\nze O\nba B-PER\nko I-PER\n\n"


def test_conll_keeps_its_columns(messages):
    def answer(tags, predicted="X"):
        return Answered({"p": {"tags": [predicted]}}, "tag", {"text": "New York"}, [(0, 8)], tags)

    assert list(conll_sentences(iter([answer(["Y"])]), "p")) == ["New_York Y X\n\n"]
    assert "hold spaces" in messages[0]
    assert list(conll_sentences(iter([answer(["Y"], None)]), "p")) == ["New_York Y _\n\n"]
    with pytest.raises(InputError, match="record 2 has no gold tags"):
        list(conll_sentences(iter([answer(["Y"]), answer(None)]), "p"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--output-format", "conll"], "is for ner and tag"), (["--json", "--output-format", "csv"], "Give one")],
)
def test_a_format_that_does_not_fit_is_refused(toy, flags, cause):
    run = invoke("predict", "-m", toy["classify"], "--text", "So ko", *flags)
    assert (run.exit_code, run.stdout) == (2, "")
    assert cause in run.stderr
