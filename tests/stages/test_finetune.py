import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import lmcli
from lmcli.errors import InputError
from tests.toy import TOPICS, write_entities, write_reviews

QUICK = {"steps": 60, "batch": 16, "lr": 3e-3}


@pytest.mark.parametrize("base", ["mlm", "nsp", "clm"])
def test_encoders_and_decoders_learn_both_tasks(toy, tmp_path, base):
    model = lmcli.finetune("classify", toy["reviews"], model=toy[base], **QUICK)["path"]
    assert lmcli.evaluate(write_reviews(tmp_path / "new.jsonl", seed=1), model=model)["metrics"]["accuracy"] > 0.9
    model = lmcli.finetune("ner", toy["entities"], model=toy[base], **QUICK)["path"]
    assert lmcli.evaluate(write_entities(tmp_path / "new.conll", seed=1), model=model)["metrics"]["f1"] > 0.9


@pytest.mark.parametrize("base", ["nsp", "clm"])
def test_pairs_are_read_as_pairs(toy, tmp_path, base):
    rows = [
        f"So {first} {noise}\tSo {second}\t{second}" for first in TOPICS for noise in TOPICS for second in TOPICS[:2]
    ]
    (data := tmp_path / "pairs.tsv").write_text("\n".join(["sentence1\tsentence2\tlabel", *rows]))
    result = lmcli.finetune("classify", data, model=toy[base], **QUICK)
    assert result["metrics"]["accuracy"] == 1
    (answer,) = lmcli.predict(model=result["path"], text="So ba mi", text_pair="So ko")
    assert answer["prediction"]["label"] == "ko"
    with pytest.raises(InputError, match="--text-pair"):
        list(lmcli.predict(model=result["path"], text="So ba mi"))
    with pytest.raises(InputError, match="trained on pairs"):
        lmcli.evaluate(toy["reviews"], model=result["path"])


@pytest.mark.parametrize(("recipe", "lr", "ratio"), [("fast", 1e-4, 30), ("fast", 1e-3, 3), ("paper", 1e-4, 1)])
def test_segment_embeddings_learn_faster_from_pairs(toy, tmp_path, recipe, lr, ratio):
    (data := tmp_path / "pairs.tsv").write_text("text\ttext_pair\tlabel\nSo ba\tSo ko\ta\nSo mi\tSo tu\tb\n")
    options = {"dev": data, "steps": 1, "warmup": 0, "weight_decay": 0, "recipe": recipe, "lr": lr}
    trained = Path(lmcli.finetune("classify", data, model=toy["nsp"], **options)["path"])
    before, after = (load_file(folder / "model.safetensors") for folder in (toy["nsp"], trained))
    # Adam's first step moves each weight by its rate.
    segments, words = (
        abs(after[name] - before[name]).max()
        for name in ("bert.embeddings.token_type_embeddings.weight", "bert.embeddings.word_embeddings.weight")
    )
    assert segments / words == pytest.approx(ratio, rel=0.05)


def test_the_best_epoch_is_kept_not_the_last(toy, tmp_path):
    contrary = write_reviews(tmp_path / "dev.jsonl", labels=("good", "bad"))
    result = lmcli.finetune("classify", toy["reviews"], model=toy["mlm"], dev=contrary, eval_every=2, **QUICK)
    entries = map(json.loads, (Path(result["path"]) / "metrics.jsonl").read_text().splitlines())
    scores = [entry["dev"]["accuracy"] for entry in entries if "dev" in entry]
    assert result["metrics"]["accuracy"] == max(scores) > scores[-1]
    assert lmcli.evaluate(model=result["path"])["metrics"] == pytest.approx(result["metrics"])


def test_entities_past_the_limit_are_trained_scored_and_found(toy, tmp_path):
    data = write_entities(tmp_path / "long.conll", length=20)
    model = lmcli.finetune("ner", data, model=toy["mlm"], max_length=8, steps=150, lr=3e-3)["path"]
    report = lmcli.evaluate(data, model=model)
    assert report["protocol"]["max_length"] == 8
    assert sum(scores["support"] for scores in report["per_label"].values()) == 80
    assert report["metrics"]["recall"] > 0.95
    text = "So" + " ze ra" * 9 + " mi"
    (answer,) = lmcli.predict(model=model, text=text)
    assert [(entity["text"], entity["end"]) for entity in answer["prediction"]["entities"]] == [("mi", len(text))]


def test_every_word_has_one_tag_however_many_pieces_it_has(toy, tmp_path):
    (data := tmp_path / "odd.conll").write_text("Zyxwell B-PER\n\u200b O\nze O\n")
    (example,) = lmcli.finetune("ner", data, dev=data, model=toy["mlm"], dry_run=True)["examples"]
    assert len(example["tokens"]) > 8
    assert example["targets"] == ["B-PER", "O", "O"]


def test_character_spans_train_too(toy, tmp_path):
    record = {
        "text": "So ba ko, mi-ze",
        "entities": [{"start": 3, "end": 8, "type": "PER"}, {"start": 10, "end": 12, "type": "LOC"}],
    }
    (data := tmp_path / "spans.jsonl").write_text(json.dumps(record) + "\n")
    (example,) = lmcli.finetune("ner", data, dev=data, model=toy["mlm"], dry_run=True)["examples"]
    assert example["targets"] == ["O", "B-PER", "I-PER", "O", "B-LOC", "O", "O"]


def test_a_dev_label_that_train_lacks_is_known_before_the_first_step(toy, tmp_path, workspace, messages):
    dev = write_reviews(tmp_path / "dev.jsonl", labels=("bad", "good", "meh"))
    with pytest.raises(InputError, match=r"dev.jsonl, line 3: the label 'meh' is not one of the training data's"):
        lmcli.finetune("classify", toy["reviews"], model=toy["mlm"], dev=dev)
    assert not workspace.exists()
    (dev := tmp_path / "dev.conll").write_text("mi B-LOC\n\nze B-ORG\n")
    lmcli.finetune("ner", toy["entities"], model=toy["mlm"], dev=dev, dry_run=True)
    assert any("dev.conll, line 3: the entity type 'ORG'" in message for message in messages)


def test_a_head_is_kept_for_the_same_labels_and_replaced_for_others(toy, tmp_path, messages):
    # Upper case sorts these the other way round.
    same = write_reviews(tmp_path / "same.jsonl", labels=("bad", "GOOD"))
    assert lmcli.finetune("classify", same, model=toy["classify"], steps=1, lr=1e-9)["metrics"]["loss"] < 0.2
    other = write_reviews(tmp_path / "other.jsonl", labels=("x", "y", "z"))
    result = lmcli.finetune("classify", other, model=toy["classify"], steps=1)
    assert any("a new one is made" in message for message in messages)
    assert len(json.loads((Path(result["path"]) / "config.json").read_text())["id2label"]) == 3


def test_from_scratch_uses_no_pretrained_weight(toy):
    def embeddings(**options):
        model = lmcli.finetune("classify", toy["reviews"], model=toy["mlm"], steps=1, lr=1e-9, **options)["path"]
        return next(lmcli.predict(model=model, task="embed", text="So ba"))["prediction"]["embedding"]

    pretrained = next(lmcli.predict(model=toy["mlm"], task="embed", text="So ba"))["prediction"]["embedding"]
    assert embeddings() == pytest.approx(pretrained, abs=1e-4)
    assert embeddings(from_scratch=True) != pytest.approx(pretrained, abs=0.1)


def test_cut_texts_are_counted(toy, messages):
    lmcli.finetune("classify", toy["reviews"], model=toy["mlm"], max_length=4, dry_run=True)
    assert "80 texts had more than 4 tokens and were cut to fit." in messages


def test_a_model_folder_holds_none_of_the_examples(toy):
    texts = [json.loads(line)["text"].encode() for line in toy["reviews"].read_text().splitlines()]
    names = sorted(path.name for path in toy["classify"].iterdir())
    assert names == [
        *("README.md", "config.json", "lmcli.json", "metrics.jsonl"),
        *("model.safetensors", "tokenizer.json", "tokenizer_config.json"),
    ]
    assert not any(text in (toy["classify"] / name).read_bytes() for name in names for text in texts)


def test_the_workspace_gives_the_newest_pretrained_model_and_never_an_older_one(toy, workspace, messages):
    for name in ("mlm", "clm", "classify"):
        shutil.copytree(toy[name], workspace / name)
    assert lmcli.finetune("ner", toy["entities"], dry_run=True)["model"] == str(workspace / "clm")
    assert any("clm, the newest pretrained" in message for message in messages)
    manifest = workspace / "clm" / "lmcli.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"finished": False}))
    with pytest.raises(InputError, match="clm: this model folder is unfinished"):
        lmcli.finetune("ner", toy["entities"])
