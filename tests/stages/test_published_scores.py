"""Published checkpoints score here as they do under transformers."""

from itertools import islice

import pytest
import transformers

import lmcli
from lmcli.errors import InputError

pytestmark = pytest.mark.hub
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def first_lines(source, count, folder):
    with source.open("rb") as file:
        (head := folder / source.name).write_bytes(b"".join(islice(file, count)))
    return head


@pytest.mark.real_data
def test_quick_sst2(real_data):
    report = lmcli.evaluate(real_data / "sst2", model="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert (report["examples"], report["metrics"]["accuracy"]) == (872, 794 / 872)


@pytest.mark.real_data
def test_wikigold(real_data):
    report = lmcli.evaluate(real_data / "wikigold", model="dslim/bert-base-NER", decode="argmax")
    assert report["metrics"]["f1"] == pytest.approx(0.7776, abs=0.001)


@pytest.mark.real_data
def test_wikitext(real_data, tmp_path):
    report = lmcli.evaluate(first_lines(real_data / "wikitext-2-raw/wiki.test.raw", 100, tmp_path), model=GPT2)
    assert report["protocol"]["tokens_scored"] == 5407
    assert report["metrics"]["perplexity"] == pytest.approx(30.257, abs=0.02)
    assert report["metrics"]["bits_per_byte"] == pytest.approx(1.0924, abs=0.0001)


@pytest.mark.real_data
def test_lambada(real_data, tmp_path):
    passages = first_lines(real_data / "lambada/lambada_test.jsonl", 200, tmp_path)
    metrics = lmcli.evaluate(passages, model=GPT2, task="lambada")["metrics"]
    assert (metrics["accuracy"], metrics["last_token_accuracy"]) == (74 / 200, 98 / 200)
    assert metrics["perplexity"] == pytest.approx(35.74, abs=0.01)


@pytest.mark.parametrize("name", [GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_greedy_generation_equals_transformers(name):
    prompts = ["The lighthouse keeper opened the door and", "def mean(values):\n"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for record in lmcli.predict(model=name, text=prompts, temperature=0, max_new_tokens=30):
        ids = model.generate(**tokenizer(record["text"], return_tensors="pt"), max_new_tokens=30, do_sample=False)[0]
        expected = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert record["text"] + record["prediction"]["completion"] == expected


def test_quick_a_model_without_a_head_embeds_but_is_not_scored(toy):
    (record,) = lmcli.predict(model=MINILM, text="Hello")
    assert len(record["prediction"]["embedding"]) == 384
    with pytest.raises(InputError, match="no trained head"):
        lmcli.evaluate(toy["reviews"], model=MINILM)


@pytest.mark.parametrize(
    ("name", "task"),
    [(MINILM, "classify"), ("distilbert/distilgpt2", "classify"), ("FacebookAI/roberta-base", "classify")],
)
def test_a_fine_tuned_published_model_gives_the_same_answer_in_transformers(toy, name, task):
    folder = lmcli.finetune(task, toy["reviews"], model=name, steps=2, batch=4)["path"]
    (expected,) = transformers.pipeline("text-classification", folder, device="cpu")("So ko ze")
    assert next(lmcli.predict(model=folder, text="So ko ze"))["prediction"] == pytest.approx(expected, abs=1e-4)
