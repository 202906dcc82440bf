from tests.server.conftest import close_to
from tests.stages.test_zero_shot import NLI, piped, save_model, scores_of


def test_an_entailment_model_is_served_with_the_names_that_it_was_given(serving, tmp_path):
    labels = {"id2label": dict(enumerate(NLI)), "label2id": {name: at for at, name in enumerate(NLI)}}
    model = save_model(tmp_path / "model", "bart", "sequence", **labels)
    server, expected = serving(model, label_words="ba,ko"), close_to(piped(model, "So ra", ["ba", "ko"]))
    body = {"records": ["So ra", ["So ra", "ba"]], "options": {"top": 2, "on_error": "keep"}}
    single, pair = server.ok("/records", body)["predictions"]
    assert scores_of(single) == expected
    assert "has two texts" in pair["error"]
    assert scores_of({"candidates": server.ok("/predict", {"inputs": "So ra"})}) == expected
