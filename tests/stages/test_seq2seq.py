"""`finetune seq2seq`, with `eval` and `predict`, on each kind of model."""

import json

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors

import lmcli
from lmcli.data.records import Record
from lmcli.errors import InputError
from lmcli.model.files.stored import StoredModel
from lmcli.options.inference import AnswerOptions
from lmcli.tasks.supervised.seq2seq import Seq2Seq
from tests.model.oracle import SMALL
from tests.toy import TOPICS, write_choices, write_entities, write_questions, write_records, write_reviews

CHAT = (
    "{% if messages[0].role == 'assistant' %}{{ raise_exception('the user begins') }}{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
WORDS = [*TOPICS, "So", "Say", "then", "user", "assistant", "system", "Answer", ":", "a", "x", "?"]
PAIRS = [{"text": f"So {own} {other}", "target": f"{other} ze"} for own in TOPICS for other in TOPICS[:2]]
QUICK = {"steps": 2, "batch": 8, "device": "cpu"}


def write_model(folder, family, chat=None):
    """Random, over a vocabulary of whole words."""
    vocabulary = {token: at for at, token in enumerate(["<pad>", "</s>", "<unk>", "<s>", "<end>", *WORDS])}
    backend = Backend(models.WordLevel(vocabulary, "<unk>"))
    backend.add_special_tokens(list(vocabulary)[:5])
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    single = {"t5": "$A </s>", "bart": "<s> $A </s>", "llama": "<s> $A"}[family]
    backend.post_processor = processors.TemplateProcessing(single, f"{single} $B </s>", [("</s>", 1), ("<s>", 3)])
    settings = SMALL[family] | {"vocab_size": len(vocabulary), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3}
    settings |= {"decoder_start_token_id": int(family == "bart")} if family != "llama" else {}
    settings |= {"max_position_embeddings": 64, "initializer_range": 0.15, "init_std": 0.15} if family != "t5" else {}
    kind = transformers.AutoModelForCausalLM if family == "llama" else transformers.AutoModelForSeq2SeqLM
    torch.manual_seed(0)
    kind.from_config(transformers.AutoConfig.for_model(family, **settings)).save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": chat}))
    return folder


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    found = {family: write_model(folder / family, family) for family in ("t5", "bart", "llama")}
    searching = {"num_beams": 3, "min_length": 20, "max_length": 30, "no_repeat_ngram_size": 1}
    (found["bart"] / "generation_config.json").write_text(json.dumps(searching))
    return found | {"chat": write_model(folder / "chat", "llama", CHAT)}


@pytest.fixture
def pairs(tmp_path):
    return write_records(tmp_path / "pairs.jsonl", PAIRS)


def task_of(folder, **options):
    return Seq2Seq.predictor(StoredModel.open(folder), AnswerOptions(**options))


def shown(task, **record):
    """What the model reads first, and what it is to write."""
    (example,) = task.training_examples([Record(record.pop("fields", {}), "data", 1, **record)])
    read = example.ids[: example.rows[0] + 1] if example.source is None else example.source
    return task.tokenizer.decode(read), task.tokenizer.decode(example.targets)


@pytest.mark.parametrize("name", ["t5", "bart", "llama", "chat"])
def test_a_model_learns_to_answer_and_transformers_answers_alike(bases, name, pairs, tmp_path):
    training = {"steps": 60, "batch": 8, "lr": 5e-3, "dropout": 0, "eval_every": 30, "device": "cpu"}
    prompt, out = "Say {text} then", tmp_path / "tuned"
    result = lmcli.finetune("seq2seq", pairs, dev=pairs, model=bases[name], prompt=prompt, out=out, **training)
    assert list(result["metrics"]) == ["loss", "exact_match", "bleu", "chrf", "rouge_l"]
    assert (result["metrics"]["exact_match"], result["kept_step"]) == (1, 60)
    assert lmcli.load(out).predict(["So ni ko", "So tu ba"]) == [{"completion": "ko ze"}, {"completion": "ba ze"}]
    scored = lmcli.evaluate(model=out)
    assert scored["metrics"] == pytest.approx(result["metrics"])
    assert scored["intervals"].keys() == scored["metrics"].keys()
    assert scored["baseline"]["exact_match"] == 0 < scored["baseline"]["chrf"]
    assert (scored["protocol"]["prompt"], scored["protocol"]["beams"]) == (prompt, 1)

    tokenizer, text = transformers.AutoTokenizer.from_pretrained(out), "Say So ni ko then"
    if name == "chat":
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    else:
        inputs = tokenizer(text, return_tensors="pt")
    has_encoder = name in ("t5", "bart")
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    written = kind.from_pretrained(out).generate(**inputs, use_cache=False)[
        0, 0 if has_encoder else inputs["input_ids"].shape[1] :
    ]
    assert tokenizer.decode(written, skip_special_tokens=True) == "ko ze"


@pytest.mark.parametrize("name", ["t5", "bart", "llama"])
def test_the_loss_is_that_of_transformers_on_the_answers_alone(bases, name, tmp_path):
    rows = [{"text": "So ba ko", "target": "mi"}, {"text": "ze", "target": "ra fo ni tu"}]
    scored = lmcli.evaluate(write_records(tmp_path / "a.jsonl", rows), model=bases[name], task="seq2seq")
    encode = Backend.from_file(str(bases[name] / "tokenizer.json")).encode
    kind = transformers.AutoModelForCausalLM if name == "llama" else transformers.AutoModelForSeq2SeqLM
    model, losses, counts = kind.from_pretrained(bases[name]), [], []
    for row in rows:
        inputs, labels = encode(row["text"]).ids, encode(row["target"]).ids
        counts.append(len(labels))
        if name == "llama":
            prompt, answer = encode(row["text"] + " Answer:").ids, [*labels[1:], 1]
            inputs, labels = prompt + answer, [-100] * len(prompt) + answer
        losses.append(model(input_ids=torch.tensor([inputs]), labels=torch.tensor([labels])).loss.item())
    assert scored["metrics"]["loss"] == pytest.approx(np.average(losses, weights=counts), rel=1e-5)


def test_each_answer_of_a_conversation_is_learned_and_old_turns_go_first(bases):
    turns = [("system", "ze"), ("user", "ba ba"), ("assistant", "ko"), ("user", "mi <end>")]
    record = {"text": "mi <end>", "messages": turns, "target": "tu"}
    assert shown(task_of(bases["chat"]), **record)[1] == "ko <end> tu <end>"
    short = task_of(bases["chat"], max_length=32)
    prompt = "<s> system : ze <end> <s> user : mi <unk> <unk> <unk> <end> <s> assistant :"
    assert (shown(short, **record), short.counts["cut"]) == ((prompt, "tu <end>"), 1)
    assert shown(task_of(bases["t5"]), text="mi", messages=[*turns[1:3], ("user", "mi")], target="tu") == (
        "user : ba ba assistant : ko user : mi </s>",
        "tu </s>",
    )


@pytest.mark.parametrize(
    ("name", "length", "prompt", "answer"),
    [
        ("t5", 6, "Say ba ba ko then </s>", "mi " * 5 + "mi"),
        ("bart", 7, "<s> Say ba ba ko then </s>", "<s>" + " mi" * 6),
        ("llama", 12, "<s> Say ba ba ko then", "mi " * 5 + "mi"),
        ("chat", 24, "<s> user : Say ba ba ko then <end> <s> assistant :", "mi " * 11 + "mi"),
    ],
)
def test_only_the_longest_texts_are_cut_and_a_cut_target_has_no_end(bases, name, length, prompt, answer, messages):
    task = task_of(bases[name], prompt="Say {text} {more} then", max_length=length)
    assert shown(task, text="ba " * 10**5, fields={"more": "ko"}, target="mi " * 30) == (prompt, answer)
    task.report_cuts("texts")
    assert ["Cut 1 input" in messages[0], "Cut 1 target" in messages[1]] == [True, True]
    with pytest.raises(InputError, match="no room for text"):
        shown(task_of(bases[name], prompt="Say " * 6 + "{text}", max_length=6), text="ba", target="mi")


def test_a_direction_must_be_named_and_is_then_kept(bases, tmp_path, messages):
    (data := tmp_path / "data").mkdir()
    for split in ("train", "val"):
        (data / f"{split}.en").write_text("".join(f"{pair['text']} then .\n" for pair in PAIRS))
        (data / f"{split}.de").write_text("".join(f"{pair['target']}\n" for pair in PAIRS))
    with pytest.raises(InputError, match="the direction is not known"):
        lmcli.finetune("seq2seq", data, model=bases["t5"], **QUICK)
    lmcli.finetune("seq2seq", data, model=bases["t5"], text_column="en", **QUICK)
    for number, named in enumerate([None, data]):
        lmcli.evaluate(named, errors=(errors := tmp_path / f"{number}.jsonl"))
        lines = list(map(json.loads, errors.read_text().splitlines()))
        assert {(line["text"][:2], line["actual"][-2:]) for line in lines} == {("So", "ze")}
        assert [line["error"] for line in lines] == sorted((line["error"] for line in lines), reverse=True)
    assert "seq2seq" in (tmp_path / lmcli.report(out=tmp_path / "report.html")["path"]).read_text()


def test_folds_score_each_record_with_its_own_answer(bases, pairs):
    result = lmcli.finetune("seq2seq", pairs, model=bases["llama"], folds=2, steps=40, batch=8, lr=5e-3, device="cpu")
    assert result["metrics"]["exact_match"] > 0.7


def test_the_checkpoint_with_the_lowest_loss_is_kept(bases, pairs, tmp_path):
    others = write_records(tmp_path / "b.jsonl", (pair | {"target": "ra fo ni"} for pair in PAIRS[:4]))
    training = QUICK | {"steps": 9, "eval_every": 3, "lr": 5e-3}
    result = lmcli.finetune("seq2seq", pairs, dev=others, model=bases["llama"], out=tmp_path / "a", **training)
    log = map(json.loads, (tmp_path / "a" / "metrics.jsonl").read_text().splitlines())
    losses = [entry["dev"]["loss"] for entry in log if "dev" in entry]
    assert result["metrics"]["loss"] == pytest.approx(min(losses))
    assert result["kept_step"] < 9


@pytest.mark.parametrize(("name", "lora"), [("t5", None), ("chat", 2)])
def test_a_stopped_run_ends_as_a_whole_one_does(bases, name, lora, pairs, tmp_path):
    training = QUICK | {"model": bases[name], "lora": lora, "steps": 3}
    whole = lmcli.finetune("seq2seq", pairs, **training)
    assert lmcli.finetune("seq2seq", pairs, out=tmp_path / "a", stop_after=1e-6, **training)["kind"] == "checkpoint"
    assert lmcli.finetune("seq2seq", pairs, out=tmp_path / "a", resume=True, **training)["metrics"] == whole["metrics"]
    assert lmcli.evaluate(model=tmp_path / "a")["metrics"] == pytest.approx(whole["metrics"], rel=1e-4)


def test_predict_takes_every_layout_and_names_a_conversation_that_is_refused(bases):
    model = lmcli.load(bases["chat"], task="seq2seq", max_new_tokens=1, top=1, on_error="keep")
    records = [{"instruction": "So ba", "input": "ko"}, {"messages": [{"role": "user", "content": "So ba ko"}]}]
    *answers, refused = model.predict(
        ["So ba ko", *records, {"messages": [{"role": "assistant", "content": "So"}] * 2}]
    )
    first, *alike, other = (own["candidates"][0]["score"] for own in (*answers, model.predict("So ba")))
    assert alike[0] == pytest.approx(first, rel=1e-4) == alike[1]
    assert other != pytest.approx(first, rel=1e-4)
    assert "line 4: the model's chat template refuses these messages: the user begins" in refused["error"]


def test_seq2seq_is_the_default_of_an_encoder_decoder_alone(bases):
    assert [lmcli.load(bases[name]).task for name in ("t5", "bart", "llama", "chat")] == ["seq2seq"] * 2 + ["clm"] * 2


def test_what_cannot_work_is_refused_or_warned_of(bases, pairs, toy, tmp_path, messages):
    for changes, words in [
        ({"model": toy["mlm"]}, "is an encoder, which cannot write"),
        ({"freeze": True}, "seq2seq has none"),
        ({"prompt": "{text} {label}"}, "takes no {label}"),
        ({"prompt": "{text} {topic}"}, "has nothing for {topic}"),
        ({"prompt": "{text} {target}"}, "holds the target itself"),
    ]:
        with pytest.raises(InputError, match=words):
            lmcli.finetune("seq2seq", pairs, **{"model": bases["t5"]} | QUICK | changes)
    with pytest.raises(InputError, match="only to seq2seq"):
        lmcli.finetune("classify", toy["reviews"], model=toy["mlm"], prompt="{text}")
    assert not any("never write" in text for text in messages)
    task_of(bases["t5"]).training_examples([Record({}, "data", 1, "So", target=own) for own in ("ba", "ba {\nko")])
    assert messages[-1].endswith("1 target of 2 exactly, as its tokenizer lacks characters such as '\\n', '{'.")


def test_an_encoder_decoder_is_fine_tuned_for_the_tasks_that_it_has_a_head_for(bases, tmp_path):
    data = write_reviews(tmp_path / "reviews.jsonl", count=40)
    for name in ("t5", "bart"):
        result = lmcli.finetune("classify", data, model=bases[name], **QUICK)
        scores = lmcli.load(result["path"], top=2).predict("So ba ko")
        inputs = transformers.AutoTokenizer.from_pretrained(result["path"])("So ba ko", return_tensors="pt")
        theirs = transformers.AutoModelForSequenceClassification.from_pretrained(result["path"])(**inputs).logits
        assert scores["score"] == pytest.approx(theirs.softmax(1).max().item(), abs=1e-5)
        for task, write in (("qa", write_questions), ("choice", write_choices)):
            result = lmcli.finetune(task, write(tmp_path / f"{task}.jsonl", count=20), model=bases[name], **QUICK)
            assert lmcli.evaluate(model=result["path"])["metrics"] == pytest.approx(result["metrics"])
    with pytest.raises(InputError, match="no head that labels words"):
        lmcli.finetune("ner", write_entities(tmp_path / "a.conll"), model=bases["t5"], **QUICK)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google/flan-t5-small", "facebook/bart-base"])
def test_a_published_model_has_the_loss_of_transformers_with_long_inputs_cut_alike(name, tmp_path):
    texts = ["A dog runs.", "Two men in orange vests are unloading cotton from an enormous lorry near the harbour."]
    targets = ["Ein Hund rennt.", "Zwei Männer laden ab."]
    data = write_records(tmp_path / "a.jsonl", ({"text": a, "target": b} for a, b in zip(texts, targets, strict=True)))
    scored = lmcli.evaluate(data, model=name, prompt="In German: {text}", max_length=16, max_new_tokens=2, beams=1)
    inputs = (tokenizer := transformers.AutoTokenizer.from_pretrained(name))(
        [f"In German: {text}" for text in texts],
        text_target=targets,
        **{"padding": True, "truncation": True, "max_length": 16, "return_tensors": "pt"},
    )
    inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)(**inputs).loss.item()
    assert scored["metrics"]["loss"] == pytest.approx(theirs, rel=1e-4)


def test_a_second_text_is_used_or_refused(bases):
    record = {"text": "So a", "text_pair": "then x"}
    with pytest.raises(InputError, match="has two texts"):
        lmcli.load(bases["t5"]).predict(record)
    joined = lmcli.load(bases["t5"], max_new_tokens=3).predict("So a then x")
    assert lmcli.load(bases["t5"], max_new_tokens=3, prompt="{text} {text_pair}").predict(record) == joined
