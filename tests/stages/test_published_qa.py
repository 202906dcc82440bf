"""Published heads for the tasks beyond classes and entities."""

import pytest

import lmcli

pytestmark = pytest.mark.hub
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"


@pytest.mark.slow
@pytest.mark.real_data
def test_xquad(real_data):
    report = lmcli.evaluate(real_data / "xquad-en", model=SQUAD)
    assert report["examples"] == 1190
    assert report["metrics"]["exact_match"] == pytest.approx(0.700, abs=0.002)
    assert report["metrics"]["f1"] == pytest.approx(0.815, abs=0.002)


def test_an_answer_at_the_end_of_a_long_text():
    text = "The tide came in and the tide went out. " * 60 + "The lighthouse was built in 1874 by Ada Moreno."
    (record,) = lmcli.predict(model=SQUAD, text=text, question="Who built the lighthouse?")
    found = record["prediction"]
    assert found["answer"] == text[found["start"] : found["end"]] == "Ada Moreno"
