"""Zero-shot and few-shot answers, against transformers."""

import json
from functools import cache
from itertools import permutations

import pytest
import torch
import transformers

import lmcli
from lmcli.errors import InputError
from lmcli.model.network import Network
from tests.toy import write_reviews

WORDS = {"bad": "ba", "good": "ko ko", "odd": "xyz"}
LABEL_WORDS = ",".join(f"{label}={word}" for label, word in WORDS.items())
ASKED = {"prompt": "{text} {label}", "label_words": "bad=ba,good=ko"}


@cache
def load(model, causal):
    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
    return kind.from_pretrained(model, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(model)


@torch.no_grad()
def likelihood(model, context, ending):
    network, tokenizer = load(model, True)
    ids, start = tokenizer(context + ending)["input_ids"], len(tokenizer(context)["input_ids"])
    if not start:
        ids, start = [tokenizer.eos_token_id, *ids], 1
    log_probs = network(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    return sum(log_probs[at - 1, ids[at]].item() for at in range(start, len(ids)))


@torch.no_grad()
def blank_likelihood(model, context, option, after):
    network, tokenizer = load(model, False)
    ids = tokenizer(context + option + after)["input_ids"]
    start, end = (len(tokenizer(text)["input_ids"]) - 1 for text in (context, context + option))
    total = 0
    for at in range(start, end):
        masked = ids[:at] + [tokenizer.mask_token_id] * (end - at) + ids[end:]
        total += network(torch.tensor([masked])).logits[0, at].log_softmax(-1)[ids[at]].item()
    return total


def log_probs(input=None, **options):
    return [
        {each.get("label", each.get("index")): each["log_prob"] for each in line["prediction"]["candidates"]}
        for line in lmcli.predict(input, top=99, **options)
    ]


def write_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize("after", ["", ". So"])
def test_a_decoders_log_likelihoods_equal_those_of_transformers(toy, after):
    texts = ["ba ba", "mi é", "ko"]
    found = log_probs(model=toy["clm"], text=texts, prompt=r"So {text}\nSo {label}" + after, label_words=LABEL_WORDS)
    for text, scores in zip(texts, found, strict=True):
        context = f"So {text}\nSo"
        expected = {label: likelihood(toy["clm"], context, f" {word}{after}") for label, word in WORDS.items()}
        assert scores == pytest.approx(expected, abs=1e-3)


def test_a_prompt_may_begin_with_its_label(toy):
    (found,) = log_probs(model=toy["clm"], text="mi mi", prompt="{label} {text}", label_words=LABEL_WORDS)
    expected = {label: likelihood(toy["clm"], "", f"{word} mi mi") for label, word in WORDS.items()}
    assert found == pytest.approx(expected, abs=1e-3)


def test_an_encoder_fills_the_blank_from_the_left(toy):
    texts = ["So ba ba", "So ko"]
    found = log_probs(model=toy["mlm"], text=texts, prompt="{text} {label}.", label_words=LABEL_WORDS)
    for text, scores in zip(texts, found, strict=True):
        expected = {label: blank_likelihood(toy["mlm"], text, f" {word}", ".") for label, word in WORDS.items()}
        assert scores == pytest.approx(expected, abs=1e-3)


def test_shots_go_before_the_question_and_never_hold_it(toy, tmp_path, messages):
    examples = write_lines(tmp_path / "e.jsonl", {"text": "So mi", "label": "bad"}, {"text": "So tu", "label": "good"})
    other, own = log_probs(model=toy["clm"], text=["So ze", "so  MI"], examples=examples, **ASKED)
    orders = ["".join(shots) + "So ze" for shots in permutations(["So mi ba\n\n", "So tu ko\n\n"])]
    assert sum(other["bad"] == pytest.approx(likelihood(toy["clm"], text, " ba"), abs=1e-4) for text in orders) == 1
    assert own["bad"] == pytest.approx(likelihood(toy["clm"], "So tu ko\n\nso  MI", " ba"), abs=1e-4)
    assert any("1 records got fewer than 2 shots" in message for message in messages)


def test_the_shots_and_each_text_are_read_once(toy, tmp_path, monkeypatch):
    counts = []
    original = Network.place

    def counting(network, *arguments):
        network.transformer.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0].ids)))
        return original(network, *arguments)

    monkeypatch.setattr(Network, "place", counting)
    examples = write_lines(tmp_path / "e.jsonl", {"text": "So mi", "label": "bad"}, {"text": "So tu", "label": "good"})
    log_probs(model=toy["clm"], text=["So ze ra"] * 50, examples=examples, **ASKED | {"label_words": LABEL_WORDS})
    tokenizer = load(toy["clm"], True)[1]
    sizes = [
        len(tokenizer(text)["input_ids"]) for text in ("So mi ba\n\nSo tu ko ko\n\n", "So ze ra", " ko ko", " xyz")
    ]
    assert sum(counts) <= sizes[0] + 50 * (2 + sizes[1] + sizes[2] - 1 + sizes[3] - 1)


def test_a_curve_has_each_counts_own_result_and_counts_what_overflows(toy, messages):
    result = lmcli.evaluate(toy["reviews"], model=toy["clm"], shots="16,0,1", **ASKED)
    zero, one, many = result["curve"]
    assert [point["shots"] for point in result["curve"]] == [0, 1, 16]
    assert result["metrics"] == many["metrics"] != one["metrics"] != zero["metrics"]
    assert one["metrics"] == lmcli.evaluate(toy["reviews"], model=toy["clm"], shots=1, **ASKED)["metrics"]
    assert one["metrics"] != lmcli.evaluate(toy["reviews"], model=toy["clm"], shots=1, seed=1, **ASKED)["metrics"]
    assert (one["protocol"]["with_fewer_shots"], many["protocol"]["with_fewer_shots"]) == (0, 80)
    assert 1 <= many["protocol"]["mean_shots"] < 5
    assert any("80 examples got fewer than 16 shots" in message for message in messages)
    assert result["intervals"].keys() == result["metrics"].keys()


@pytest.mark.parametrize("model", ["clm", "mlm"])
def test_eval_agrees_with_predict(toy, model):
    answers = list(lmcli.predict(toy["reviews"], model=toy[model], **ASKED))
    result = lmcli.evaluate(toy["reviews"], model=toy[model], **ASKED)
    assert result["metrics"]["accuracy"] == sum(line["label"] == line["prediction"]["label"] for line in answers) / 80
    assert (result["task"], result["baseline"]) == ("classify", {"accuracy": 0.5})
    assert answers[0]["prediction"].keys() == {"label", "score"}


def test_the_shots_of_a_folder_come_from_train(toy, tmp_path):
    write_reviews(tmp_path / "train.jsonl", 3)
    write_reviews(tmp_path / "dev.jsonl", 10, seed=1)
    with pytest.raises(InputError, match=r"train.jsonl: has 3 different examples, too few for --shots 4"):
        lmcli.evaluate(tmp_path, model=toy["clm"], shots=4, **ASKED)


@pytest.mark.parametrize("model", ["clm", "mlm"])
def test_a_long_text_loses_its_start_and_is_counted(toy, model, messages):
    long, longer = log_probs(model=toy[model], text=["So" + " mi" * 40, "So ba ba" + " mi" * 60], **ASKED)
    assert long == pytest.approx(longer, abs=1e-4)
    assert any("2 records had more than 32 tokens" in message for message in messages)


def test_a_language_model_chooses_among_typed_options_or_abstains(toy):
    asked = {"model": toy["clm"], "text": "So mi mi", "choice": ["ba ba", "mi"]}
    expected = [likelihood(toy["clm"], "So mi mi", ending) for ending in (" ba ba", " mi")]
    assert log_probs(**asked) == [pytest.approx(dict(enumerate(expected)), abs=1e-3)]
    (line,) = lmcli.predict(**asked)
    assert line["prediction"] == {
        "index": 1,
        "scores": pytest.approx(torch.tensor(expected).softmax(0).tolist(), abs=1e-4),
    }
    assert next(lmcli.predict(**asked | {"choice": ["ba", "ko"]}, min_score=1))["prediction"]["index"] is None


def test_a_cloze_set_scores_each_candidate_with_the_rest_of_its_sentence(toy, tmp_path):
    (data := tmp_path / "cloze.txt").write_text("1 So mi mi .\n2 So XXXXX mi .\tmi\t\tba|mi|ko\n\n" * 2)
    expected = {
        at: likelihood(toy["clm"], "So mi mi . So", f" {word} mi .") for at, word in enumerate(["ba", "mi", "ko"])
    }
    assert log_probs(data, model=toy["clm"], task="choice")[0] == pytest.approx(expected, abs=1e-3)
    loss = -torch.tensor(list(expected.values())).log_softmax(0)[1].item()
    assert lmcli.evaluate(data, model=toy["clm"], task="choice")["metrics"]["loss"] == pytest.approx(loss, abs=1e-3)


def test_normalised_accuracy_does_not_favour_the_short_option(toy, tmp_path):
    options = ["mi mi mi mi mi", "."]
    data = write_lines(tmp_path / "c.jsonl", {"text": "So mi", "choices": options, "label": 0})
    scores = [likelihood(toy["clm"], "So mi", f" {option}") for option in options]
    metrics = lmcli.evaluate(data, model=toy["clm"], task="choice")["metrics"]
    assert metrics["accuracy"] == (scores[0] > scores[1])
    assert metrics["normalised_accuracy"] == (scores[0] / 14 > scores[1]) == 1


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("classify", ASKED, "no language-model head"),
        ("clm", ASKED | {"task": "ner"}, "--prompt is for classify and choice"),
        ("clm", {"shots": 2}, "--shots belongs to"),
        ("classify", {"label_words": "a,b"}, "--label-words belongs to"),
        ("clm", {"prompt": "{text} {label}"}, "needs the labels"),
        ("clm", ASKED | {"shots": 2}, "Name a file with --examples"),
        ("clm", ASKED | {"shots": "0,1"}, "takes one count"),
        ("clm", ASKED | {"long_text": "windows"}, "--long-text belongs to"),
        ("clm", ASKED | {"prompt": "{text} {text_pair} {label}"}, "--text-pair"),
        ("clm", {"task": "choice"}, "two or more options"),
        ("mlm", ASKED | {"max_length": 3}, "no room"),
    ],
)
def test_what_does_not_fit_a_prompt_is_refused(toy, model, options, cause):
    with pytest.raises(InputError, match=cause):
        list(lmcli.predict(model=toy[model], text="So ba", **options))


def test_a_label_with_no_word_is_named_with_its_line(toy):
    with pytest.raises(InputError, match="line 2: the label 'good' is not one of those in --label-words"):
        lmcli.evaluate(toy["reviews"], model=toy["clm"], **ASKED | {"label_words": "bad=ba,fine=ko"})


@pytest.mark.hub
@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_quick_published_decoders(model, tmp_path):
    words, text = {"0": "terrible", "1": "utterly marvellous"}, "a charming, funny film"
    asked = {"model": model, "text": text, "prompt": r"Review: {text}\nIt was {label}"}
    asked["label_words"] = ",".join(map("=".join, words.items()))
    examples = write_lines(tmp_path / "e.jsonl", {"text": "dull", "label": 0}, {"text": text, "label": 1})
    for shots, more in (("", {}), ("Review: dull\nIt was terrible\n\n", {"examples": examples})):
        context = f"{shots}Review: {text}\nIt was"
        expected = {label: likelihood(model, context, f" {word}") for label, word in words.items()}
        assert log_probs(**asked, **more) == [pytest.approx(expected, abs=1e-3)]


@pytest.mark.hub
@pytest.mark.parametrize("model", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"])
def test_published_encoders(model):
    words = ["great", "unwatchable"]
    (found,) = log_probs(model=model, text="A dull film.", prompt="{text} It was {label}.", label_words=",".join(words))
    expected = {word: blank_likelihood(model, "A dull film. It was", f" {word}", ".") for word in words}
    assert found == pytest.approx(expected, abs=1e-3)


def test_calibration_divides_by_what_an_empty_text_gets(toy):
    def shares(text):
        return torch.tensor([likelihood(toy["clm"], f"So {text}.", word) for word in (" ba", " ko")]).softmax(0)

    expected = shares("mi ko") / (shares("N/A") + shares(""))
    (line,) = lmcli.predict(model=toy["clm"], text="mi ko", calibrate=True, **ASKED | {"prompt": "So {text}. {label}"})
    assert line["prediction"]["label"] == ("bad", "good")[expected.argmax()]
    assert line["prediction"]["score"] == pytest.approx((expected.max() / expected.sum()).item(), abs=1e-4)


def test_one_answer_to_everything_is_pointed_out(toy, messages):
    lmcli.evaluate(toy["reviews"], model=toy["clm"], **ASKED | {"label_words": "bad=ba,good=xyzzy"})
    assert any("every example got the same label" in message for message in messages)
