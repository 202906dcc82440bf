"""Encoder-decoders that answer prompts and score answers, and entailment models that classify, against transformers."""

import json
import shutil
from functools import cache

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import lmcli
from lmcli.errors import InputError
from lmcli.model.network import Network
from tests.model.oracle import MAX_LENGTH, SPECIAL, their_model
from tests.stages.test_prompting import log_probs, write_lines
from tests.toy import TOPICS

WORDS = {"bad": "ba", "good": "ko ko", "odd": "mi tu ze"}
LABEL_WORDS = ",".join(map("=".join, WORDS.items()))
TEXTS = ["So ba ra fo", "ni", "So ze ze ko ni ra"]
SENTINELS = ["<extra_id_0>", "<extra_id_1>"]
NLI = ("contradiction", "neutral", "entailment")


def save_model(folder, family, head, **settings):
    """A random one, whose tokenizer has a token for each word and the family's own template."""
    roles = {f"{role}_token": f"<{role}>" for role in sorted(SPECIAL._fields, key=lambda role: getattr(SPECIAL, role))}
    tokens = [*roles.values(), *SENTINELS, *TOPICS, "So", "This", "example", "is", ".", "?", "N", "/", "A"]
    backend = Tokenizer(models.WordLevel({token: at for at, token in enumerate(tokens)}, "<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    single, pair = {
        "t5": ("$A <eos>", "$A <eos> $B <eos>"),
        "bart": ("<bos> $A <eos>", "<bos> $A <eos> <eos> $B <eos>"),
        "bert": ("<cls> $A <sep>", "<cls> $A <sep> $B:1 <sep>:1"),
    }[family]
    backend.post_processor = processors.TemplateProcessing(
        single, pair, [(name, tokens.index(name)) for name in roles.values()]
    )
    if family == "t5":
        backend.add_special_tokens(SENTINELS)
        del roles["mask_token"]
    inputs = ["input_ids", *["token_type_ids"] * (family == "bert"), "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=MAX_LENGTH, model_input_names=inputs, **roles
    ).save_pretrained(folder)
    their_model(family, head, **settings).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(family, labels=None):
        settings = (
            {"id2label": dict(enumerate(labels)), "label2id": {name: at for at, name in enumerate(labels)}}
            if labels
            else {}
        )
        return save_model(tmp_path_factory.mktemp(family), family, "sequence" if labels else "lm", **settings)

    return make


@pytest.fixture(params=["t5", "bart"])
def model(request, made):
    return made(request.param)


@cache
def load(model):
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model, dtype=torch.float32)
    return network, transformers.AutoTokenizer.from_pretrained(model)


@torch.no_grad()
def likelihood(model, source, target, scored=slice(None)):
    """From transformers' loss, over the `scored` tokens of the target."""
    network, tokenizer = load(model)
    ids = tokenizer(text_target=target, truncation=True, return_tensors="pt")["input_ids"]
    labels = torch.full_like(ids, -100)
    labels[:, scored] = ids[:, scored]
    inputs = tokenizer(source, truncation=True, return_tensors="pt")
    loss = network(**inputs, decoder_input_ids=network.prepare_decoder_input_ids_from_labels(ids), labels=labels).loss
    return -loss.item() * labels[:, scored].numel()


def in_a_gap(model, before, option, after):
    tokenizer = load(model)[1]
    if tokenizer.mask_token is None:
        return likelihood(model, before + SENTINELS[0] + after, f" {option}".join(SENTINELS), slice(1, -1))
    start = len(tokenizer(before)["input_ids"]) - 1
    return likelihood(model, f"{before} {tokenizer.mask_token}{after}", f"{before} {option}{after}", slice(start, None))


def answers(model, source):
    return pytest.approx({label: likelihood(model, source, word) for label, word in WORDS.items()}, abs=1e-3)


@pytest.mark.parametrize("prompt", ["{text} is ?", "{text} is ? {label}", r"{text} is ?\n{label}\n"])
def test_a_label_that_ends_the_prompt_is_the_decoders_whole_answer(model, prompt):
    texts = [*TEXTS, "So [MASK] ba"]
    found = log_probs(model=model, text=texts, prompt=prompt, label_words=LABEL_WORDS)
    assert found == [answers(model, f"{text} is ?") for text in texts]


def test_a_label_within_the_prompt_fills_a_gap(model):
    found = log_probs(model=model, text=TEXTS, prompt="{text} is {label}. So", label_words=LABEL_WORDS)
    for text, scores in zip(TEXTS, found, strict=True):
        expected = {label: in_a_gap(model, f"{text} is", word, ". So") for label, word in WORDS.items()}
        assert scores == pytest.approx(expected, abs=1e-3)


def test_options_follow_the_text_or_fill_its_blank(model):
    options = ["ba ba", "mi"]
    for prompt, end in ((None, ""), ("{text} ?", " ?")):
        follows, fills = log_probs(model=model, text=["So ra", "So XXXXX ra"], choice=options, prompt=prompt)
        assert follows == pytest.approx(
            {at: likelihood(model, "So ra" + end, own) for at, own in enumerate(options)}, abs=1e-3
        )
        assert fills == pytest.approx(
            {at: in_a_gap(model, "So", own, " ra" + end) for at, own in enumerate(options)}, abs=1e-3
        )


def test_the_encoder_reads_the_shots_with_their_answers(model, tmp_path):
    examples = write_lines(tmp_path / "e.jsonl", {"text": "So fo", "label": "good"})
    found = log_probs(model=model, text="ni", prompt="{text} ?", label_words=LABEL_WORDS, examples=examples)
    assert found == [answers(model, "So fo ? ko ko\n\nni ?")]


def test_calibration_divides_by_an_encoder_decoders_answer_to_nothing(model):
    def shares(text):
        return torch.tensor([likelihood(model, f"{text} ?", word) for word in WORDS.values()]).softmax(0)

    expected = shares("So ra") / (shares("N/A") + shares(""))
    answer = lmcli.load(model, prompt="{text} ?", label_words=LABEL_WORDS, calibrate=True).predict("So ra")
    score = pytest.approx((expected.max() / expected.sum()).item(), abs=1e-4)
    assert answer == {"label": list(WORDS)[expected.argmax()], "score": score}


def test_the_encoder_reads_each_prompt_once_in_any_number_of_batches(made, monkeypatch):
    sizes, forward = [], Network.forward

    def counting(network, packed):
        sizes.append(len(packed.source.ids))
        return forward(network, packed)

    monkeypatch.setattr(Network, "forward", counting)
    lengths = [1 + number % 20 for number in range(300)]
    log_probs(model=made("t5"), text=["ra " * length for length in lengths], prompt="{text}", label_words=LABEL_WORDS)
    assert len(sizes) > 1
    assert sum(sizes) == sum(length + 1 for length in lengths)


def test_a_long_prompt_keeps_both_its_ends(made, messages):
    model, asked = made("bart"), {"prompt": "This {text} ?", "label_words": LABEL_WORDS}
    fitting = "ra " * (MAX_LENGTH - 4)
    found = log_probs(model=model, text=[fitting, "ra " * 12 + "ba " * 30 + "ra " * 12], **asked)
    assert found == [answers(model, f"This {fitting}?")] * 2
    assert any("1 records had more than 24 tokens" in message for message in messages)


def test_a_long_text_before_a_gap_loses_its_start(model):
    asked = {"model": model, "prompt": "{text} {label}.", "label_words": LABEL_WORDS}
    long, longer = log_probs(text=["ra " * 40, "ba " * 9 + "ra " * 40], **asked)
    assert long == pytest.approx(longer, abs=1e-4)


def test_eval_of_an_encoder_decoder_has_the_loss_of_its_likelihoods(model, tmp_path):
    data = write_lines(
        tmp_path / "d.jsonl", *({"text": text, "label": own} for text, own in zip(TEXTS, WORDS, strict=True))
    )
    result = lmcli.evaluate(data, model=model, prompt="{text} ?", label_words=LABEL_WORDS)
    table = torch.tensor([[likelihood(model, f"{text} ?", word) for word in WORDS.values()] for text in TEXTS])
    assert result["metrics"]["loss"] == pytest.approx(-table.log_softmax(1).diag().mean().item(), abs=1e-3)


def test_a_gap_needs_a_token_for_it(made, tmp_path):
    folder = shutil.copytree(made("bart"), tmp_path / "model")
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"mask_token": None}))
    with pytest.raises(InputError, match="no token for a gap"):
        log_probs(model=folder, text="So", prompt="{text} {label}.", label_words=LABEL_WORDS)


def scored(input=None, **options):
    return [line["prediction"]["log_prob"] for line in lmcli.predict(input, task="score", **options)]


def test_score_gives_transformers_loss_of_the_second_text(model, messages):
    texts, seconds = [*TEXTS, "ra " * 40], ["ko ko", "ba mi " * 20, "tu", "ze"]
    expected = [likelihood(model, *pair) for pair in zip(texts, seconds, strict=True)]
    assert scored(model=model, text=texts, text_pair=seconds) == pytest.approx(expected, abs=1e-3)
    assert any("2 records had more than 24 tokens" in message for message in messages)
    answer = lmcli.load(model, task="score", prompt="This {text} ?").predict([("ni", "ko ko")])[0]
    assert answer["log_prob"] == pytest.approx(likelihood(model, "This ni ?", "ko ko"), abs=1e-3)
    assert answer["token_count"] == len(load(model)[1]("ko ko")["input_ids"])


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"target": "ko mi tu", "text": "So ba ra"}, {}),
        ({"text": "So ba ra", "text_pair": "ko mi tu"}, {}),
        ({"sentence1": "So ba ra", "sentence2": "ko mi tu"}, {"pair_column": "sentence2"}),
        ({"instruction": "So", "input": "ba ra", "output": "ko mi tu"}, {}),
        ({"de": "ko mi tu", "en": "So ba ra"}, {"text_column": "en"}),
        ({"text": "So ba ra", "target": "ze", "mine": "ko mi tu"}, {"pair_column": "mine"}),
        ({"text": "So ba ra", "target": "ze", "mine": "ko mi tu"}, {"label_column": "mine"}),
    ],
)
def test_score_finds_the_second_text_of_a_record(made, tmp_path, record, options):
    expected = likelihood(made("t5"), "So ba ra", "ko mi tu")
    assert scored(write_lines(tmp_path / "d.jsonl", record), model=made("t5"), **options) == pytest.approx(
        [expected], abs=1e-3
    )


@pytest.mark.parametrize(
    ("labels", "options", "cause"),
    [
        (None, {"task": "score"}, "scores a second as its answer"),
        (None, {"label_words": "ba,ko"}, "needs a question"),
        (None, {"label_words": "ba,ko", "prompt": "So ?"}, "has no {text}"),
        (NLI, {"prompt": "So {label}"}, "needs the labels"),
        (NLI, {"label_words": "ba"}, "a word for each label"),
        (NLI, {"label_words": "ba,ko", "prompt": "So ba"}, "a claim about the text"),
        (NLI, {"label_words": "ba,ko", "prompt": "{text} is {label}"}, "a claim about the text"),
        (NLI, {"label_words": "ba,ko", "prompt": "So " * 19 + "{label}"}, "beside a hypothesis of 20"),
        (NLI, {"label_words": "ba,ko", "text_pair": "mi"}, "has two texts"),
        (NLI, {"label_words": "ba,ko", "calibrate": True}, "--calibrate belongs to"),
        (NLI, {"label_words": "ba,xyz"}, "cannot spell 'xyz'"),
        (("yes", "no"), {"label_words": "ba,ko"}, "--label-words belongs to"),
    ],
)
def test_what_cannot_be_asked_is_refused(made, labels, options, cause):
    with pytest.raises(InputError, match=cause):
        list(lmcli.predict(model=made("bart", labels), text="So ba", **options))


def test_score_takes_the_prompt_that_a_model_was_fine_tuned_with(made, tmp_path):
    data = write_lines(tmp_path / "d.jsonl", *({"text": f"So {word}", "target": f"{word} ko ."} for word in TOPICS))
    model = tmp_path / "model"
    lmcli.finetune("seq2seq", data, model=made("t5"), prompt="This {text} ?", steps=1, device="cpu", out=model)
    expected = likelihood(model, "This ni ?", "ko")
    assert scored(model=model, text="ni", text_pair="ko") == pytest.approx([expected], abs=1e-3)


@cache
def pipeline(model):
    return transformers.pipeline("zero-shot-classification", model=str(model), device="cpu")


def piped(model, text, names, **options):
    output = pipeline(model)(text, list(names), **options)
    return dict(zip(output["labels"], output["scores"], strict=True))


def scores_of(prediction):
    return {each["label"]: each["score"] for each in prediction["candidates"]}


@pytest.mark.parametrize("multi_label", [None, ","])
@pytest.mark.parametrize(
    ("family", "labels"),
    [("bart", NLI), ("bert", ("ENTAILMENT", "NEUTRAL", "CONTRADICTION")), ("bert", ("entailment", "not_entailment"))],
)
def test_an_entailment_model_has_the_scores_of_the_pipeline(made, family, labels, multi_label):
    model, names, texts = made(family, labels), list(WORDS.values()), [*TEXTS, "So ba ra ni fo " * 9]
    for prompt in (None, "So " * 12 + "{label} ?"):  # the second is longer than what stays of a text
        asked = {"multi_label": bool(multi_label)} | (
            {"hypothesis_template": prompt.replace("label", "")} if prompt else {}
        )
        loaded = lmcli.load(model, label_words=",".join(names), prompt=prompt, multi_label=multi_label, top=3)
        for text, found in zip(texts, loaded.predict(texts), strict=True):
            expected = piped(model, text, names, **asked)
            assert scores_of(found) == pytest.approx(expected, abs=2e-5)
            if multi_label:
                assert {each["label"] for each in found["labels"]} == {name for name in names if expected[name] >= 0.5}
            else:
                assert found["label"] == next(iter(expected))


def test_one_label_is_judged_against_the_output_that_is_named_contradiction(made):
    model = made("bert", ("entailment", "contradiction", "neutral"))
    own = scores_of(lmcli.load(model, top=3).predict([("So ra", "This example is ba.")])[0])
    found = lmcli.load(model, label_words="ba", multi_label=",", top=1).predict("So ra")
    assert scores_of(found) == {"ba": pytest.approx(own["entailment"] / (1 - own["neutral"]), abs=1e-4)}


def test_windows_take_the_mean_of_their_logits(made):
    loaded = lmcli.load(made("bart", NLI), label_words="ba,ko", top=2, long_text="windows")
    words = ["ra"] * 10 + ["ze"] * 10  # 15 fit beside the hypothesis
    whole, *parts = loaded.predict([" ".join(part) for part in (words, words[:15], words[5:])])
    odds = [torch.tensor(scores_of(each)["ba"]).logit().item() for each in (whole, *parts)]
    assert odds[0] == pytest.approx((odds[1] + odds[2]) / 2, abs=1e-4)
    assert odds[1] != pytest.approx(odds[2], abs=1e-3)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["ba", "ko", "mi"], {}),
        (["ba", "ko", "mi"], {"prompt": "This example is {label}."}),
        ([0, 1, 2], {"label_words": "0=ba,1=ko,2=mi"}),
    ],
)
def test_eval_takes_the_names_from_the_data(made, tmp_path, labels, options):
    model, names = made("bart", NLI), ["ba", "ko", "mi"]
    data = write_lines(
        tmp_path / "d.jsonl", *({"text": text, "label": own} for text, own in zip(TEXTS, labels, strict=True))
    )
    result = lmcli.evaluate(data, model=model, **options)
    right = torch.tensor([piped(model, text, names)[name] for text, name in zip(TEXTS, names, strict=True)])
    assert result["metrics"]["loss"] == pytest.approx(-right.log().mean().item(), abs=1e-4)
    assert result["protocol"]["label_words"] == dict(zip(map(str, labels), names, strict=True))


@pytest.mark.parametrize(
    ("cells", "options"), [([["ba"], ["ba", "ko"], []], {}), (["ba", "ba|ko", ""], {"multi_label": "|"})]
)
def test_eval_judges_each_of_several_labels_alone(made, tmp_path, cells, options):
    model = made("bart", NLI)
    data = write_lines(
        tmp_path / "d.jsonl", *({"text": text, "labels": own} for text, own in zip(TEXTS, cells, strict=True))
    )
    scores = [piped(model, text, ["ba", "ko"], multi_label=True) for text in TEXTS]
    table, marks = torch.tensor([[own["ba"], own["ko"]] for own in scores]), torch.tensor([[1.0, 0], [1, 1], [0, 0]])
    loss = torch.nn.functional.binary_cross_entropy(table, marks).item()
    assert lmcli.evaluate(data, model=model, **options)["metrics"]["loss"] == pytest.approx(loss, abs=1e-4)


def test_pairs_and_the_models_own_labels_stay_plain_inference(made, tmp_path, messages):
    model = made("bart", NLI)
    pairs = ({"text": text, "text_pair": "ba", "label": own} for text, own in zip(TEXTS, NLI, strict=True))
    data = write_lines(tmp_path / "pairs.jsonl", *pairs)
    right = [scores_of(line["prediction"])[line["label"]] for line in lmcli.predict(data, model=model, top=3)]
    result = lmcli.evaluate(data, model=model)
    assert result["metrics"]["loss"] == pytest.approx(-torch.tensor(right).log().mean().item(), abs=1e-4)
    singles = write_lines(tmp_path / "singles.jsonl", *({"text": text, "label": at} for at, text in enumerate(TEXTS)))
    assert "prompt" not in result["protocol"] | lmcli.evaluate(singles, model=model)["protocol"]
    assert sum("these are single" in message for message in messages) == 1


def test_a_model_that_was_fine_tuned_on_pairs_takes_single_texts_with_names(made, tmp_path):
    pairs = ({"text": f"So {word}", "text_pair": word, "label": NLI[at % 3]} for at, word in enumerate(TOPICS * 3))
    data, model = write_lines(tmp_path / "pairs.jsonl", *pairs), tmp_path / "model"
    lmcli.finetune("classify", data, model=made("bert"), steps=1, device="cpu", out=model)
    found = lmcli.load(model, label_words="ba,ko", top=2).predict("So ra")
    assert scores_of(found) == pytest.approx(piped(model, "So ra", ["ba", "ko"]), abs=1e-4)
    named, own = (
        write_lines(
            tmp_path / f"{labels[0]}.jsonl",
            *({"text": f"So {word}", "label": label} for word, label in zip(TOPICS, labels, strict=False)),
        )
        for labels in (["ba", "ko"], NLI)
    )
    assert lmcli.evaluate(named, model=model)["per_label"].keys() == {"ba", "ko"}
    with pytest.raises(InputError, match="trained on pairs"):
        lmcli.evaluate(own, model=model)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_published_t5(name):
    text, words = "A charming, funny film.", ["positive", "utterly unwatchable"]
    asked = {"model": name, "text": text, "label_words": ",".join(words)}
    source = f"Review: {text}\nIs it positive?"
    expected = {word: likelihood(name, source, word) for word in words}
    assert log_probs(prompt=r"Review: {text}\nIs it positive?", **asked) == [pytest.approx(expected, abs=1e-3)]
    expected = {word: in_a_gap(name, f"{text} It was", word, " indeed.") for word in words}
    assert log_probs(prompt="{text} It was {label} indeed.", **asked) == [pytest.approx(expected, abs=1e-3)]
    assert scored(model=name, text=text, text_pair="Ein Film.") == pytest.approx(
        [likelihood(name, text, "Ein Film.")], abs=1e-3
    )


@pytest.mark.hub
@pytest.mark.slow
def test_published_bart_fills_a_gap():
    name, words = "facebook/bart-base", ["great", "unwatchable"]
    found = log_probs(model=name, text="A dull film.", prompt="{text} It was {label}.", label_words=",".join(words))
    assert found == [
        pytest.approx({word: in_a_gap(name, "A dull film. It was", word, ".") for word in words}, abs=1e-3)
    ]


@pytest.mark.hub
@pytest.mark.slow
def test_published_entailment_model():
    name, names = "facebook/bart-large-mnli", ["billing", "travel", "winter sport"]
    texts = ["I was charged twice this month.", "We fly to Oslo to ski."]
    loaded = lmcli.load(name, label_words=",".join(names), top=3)
    for model, is_multi in ((loaded, False), (loaded.with_options(multi_label=","), True)):
        expected = [pytest.approx(piped(name, text, names, multi_label=is_multi), abs=1e-4) for text in texts]
        assert list(map(scores_of, model.predict(texts))) == expected
