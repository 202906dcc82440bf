import pytest

import lmcli
from lmcli.errors import InputError
from tests.stages.peers import answer, as_published, peer, tuned
from tests.toy import write_questions, write_records

WINDOWS = {"max_length": 16, "overlap": 3}


@pytest.fixture(scope="module", params=["nsp", "clm"])
def model(request, toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qa")
    data = write_questions(folder / "questions.jsonl", noise=14, unanswerable=20)
    return tuned("qa", data, toy[request.param], steps=100, out=folder / "model", **WINDOWS)


def test_answers_are_found_in_any_window_and_missing_ones_are_not(model, tmp_path):
    report = lmcli.evaluate(write_questions(tmp_path / "new.jsonl", 40, 20, unanswerable=10, seed=1), model=model)
    assert report["protocol"]["windows"] == 120
    assert min(report["metrics"][name] for name in ("exact_match", "f1", "has_answer_f1", "no_answer_accuracy")) > 0.9
    assert report["baseline"]["exact_match"] == 0.25

    text = "So" + " ze ra" * 12 + " ba ko ni"
    found = answer(model, text, question="So mi", top=3)
    assert (found["answer"], found["start"], found["end"]) == ("ba ko", len(text) - 8, len(text) - 3)
    assert len({(entry["start"], entry["end"]) for entry in found["candidates"]}) == 3
    assert all(text[entry["start"] : entry["end"]] == entry["answer"] for entry in found["candidates"])
    assert answer(model, text, question="So mi", max_answer_length=1)["answer"] != "ba ko"
    abstention = answer(model, text, question="So mi", min_score=1)
    assert abstention == {"answer": None, "start": None, "end": None, "score": found["score"]}
    assert answer(model, "So ze ra fo ni ze", question="So mi")["answer"] == ""


def test_the_score_is_that_of_transformers_logits(model, tmp_path):
    output = peer(model, "QuestionAnswering")("So mi", "So ze ba ko ra")
    is_decoder = "Llama" in (model / "config.json").read_text()
    rows = [9 if is_decoder else 0, 4, 5, 6, 7, 8]  # no answer, then the five words
    starts, ends = (logits[0, rows].softmax(dim=0) for logits in (output.start_logits, output.end_logits))
    found = answer(as_published(model, tmp_path / "published"), "So ze ba ko ra", question="So mi")
    score = pytest.approx(float(starts[3] * ends[4]), abs=1e-5)
    assert found == {"answer": "ba ko", "start": 6, "end": 11, "score": score}


def test_an_overlap_that_fills_the_window_is_refused(toy, tmp_path):
    with pytest.raises(InputError, match="--overlap 7 is not under the 7 tokens of text"):
        tuned("qa", write_questions(tmp_path / "questions.jsonl"), toy["nsp"], max_length=16, overlap=7)


def test_an_answer_that_fits_no_window_is_reported_and_not_taught_as_missing(toy, tmp_path, messages):
    long = "ba" + " ko" * 13
    records = [
        {"question": "So mi", "context": f"So {text} ze", "answers": [{"text": text, "answer_start": 3}]}
        for text in ("ba ko", long)
    ]
    data = write_records(tmp_path / "questions.jsonl", records)
    plan = lmcli.finetune("qa", data, dev=data, model=toy["nsp"], dry_run=True, **WINDOWS)
    assert [example["answer"] for example in plan["examples"]] == ["ba ko"]
    assert any("line 2: 1 answers fit in no window" in message for message in messages)
