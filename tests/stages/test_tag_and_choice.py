import pytest

import lmcli
from lmcli.errors import InputError
from tests.stages.peers import answer, as_published, peer, tuned
from tests.toy import write_choices, write_records, write_tagged_words


def test_tagging(toy, tmp_path, messages):
    model = tuned("tag", write_tagged_words(tmp_path / "words.jsonl", length=12), toy["mlm"], max_length=8, steps=30)
    report = lmcli.evaluate(write_tagged_words(tmp_path / "new.jsonl", length=12, seed=1), model=model)
    assert (report["metrics"]["accuracy"], report["protocol"]["words"]) == (1, 60 * 13)

    expected = {"tokens": ["So", "ba", "ko", "ra"], "tags": ["VERB", "NOUN", "VERB", "NOUN"]}
    assert answer(as_published(model, tmp_path / "published"), "So ba  ko ra") == expected
    assert peer(model, "TokenClassification")("So ba ko ra").logits[0, 1:-1].argmax(dim=1).tolist() == [1, 0, 1, 0]
    assert answer(model, "So ba", min_score=1)["tags"] == [None, None]

    odd = write_records(tmp_path / "odd.jsonl", [{"tokens": ["So", "ba", "\u200b"], "tags": ["verb", "NOUN", "X"]}])
    assert lmcli.evaluate(odd, model=model)["metrics"]["accuracy"] == pytest.approx(2 / 3)
    assert any("odd.jsonl, line 1: the tags 'X' are not among the model's" in message for message in messages)
    with pytest.raises(InputError, match="Check --label-column"):
        lmcli.evaluate(toy["entities"], model=model)


@pytest.mark.parametrize(("base", "head"), [("nsp", "MultipleChoice"), ("clm", "SequenceClassification")])
def test_choice_among_any_number_of_options(toy, tmp_path, base, head):
    model = tuned("choice", write_choices(tmp_path / "choices.jsonl"), toy[base], steps=40)
    assert lmcli.evaluate(write_choices(tmp_path / "new.jsonl", seed=1), model=model)["metrics"]["accuracy"] > 0.9

    options = ["So ko", "So ze ko ra", "So ba ni", "So ko ko", "So ni ko"]
    scores = peer(model, head)(["So ze"] * 5, options).logits.flatten().softmax(dim=0).tolist()
    published = as_published(model, tmp_path / "published")
    assert answer(published, "So ze", choice=options) == {"index": 2, "scores": pytest.approx(scores, rel=1e-3)}
    unsure = answer(model, "So ze", choice=options[:1] * 2, min_score=0.6, top=1)
    assert unsure == {"index": None, "scores": [0.5, 0.5], "candidates": [{"index": 0, "score": 0.5}]}
    with pytest.raises(InputError, match="cannot do classify"):
        answer(model, "So ze", task="classify")


@pytest.mark.parametrize(
    ("text", "seen"),
    [("So ba ze ra fo ni mi", "[CLS] fo ni mi[SEP]So[SEP]"), ("So mi XXXXX tu", "[CLS]So mi[SEP]So tu[SEP]")],
)
def test_a_long_text_loses_its_start_and_options_fill_a_blank(toy, tmp_path, text, seen):
    data = write_records(tmp_path / "one.jsonl", [{"text": text, "choices": ["So", "So ko"], "label": 1}])
    (example,) = lmcli.finetune("choice", data, dev=data, model=toy["nsp"], max_length=7, dry_run=True)["examples"]
    assert "".join(example["tokens"][:7]).replace("Ġ", " ") == seen
    assert (example["options"], example["index"]) == (2, 1)
