import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import lmcli
from lmcli.errors import InputError
from tests.cli.test_shell import invoke

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


def write_files(folder, **files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name.replace("_", ".")).write_text(content)
    return folder


def finding(result, words):
    (found,) = (text for text in result["findings"] if words in text)
    return found


def test_planted_faults_are_counted_and_placed(tmp_path):
    data = write_files(
        tmp_path / "data",
        train_csv="text,label\nfine film,pos\nFine  film,pos\nso so,pos\nso so,neg\nawful,neg\nno verdict,\n",
        dev_csv="text,label\nAWFUL,neg\nodd one,mixed\n",
        test_csv="text,label\nodd one,-1\nnew one,-1\nthird one,-1\n",
    )
    result = lmcli.inspect(data)
    train, dev, test = result["splits"].values()
    assert (result["kind"], result["task"], list(result["splits"])) == ("data", "classify", ["train", "dev", "test"])
    assert [(split["examples"], split["unlabelled"]) for split in (train, dev, test)] == [(5, 1), (2, 0), (3, 3)]
    assert (train["labels"], train["duplicates"], train["conflicting_labels"]) == ({"pos": 3, "neg": 2}, 2, 1)
    assert train["words"] == {"min": 1, "median": 2, "mean": 1.8, "p95": 2, "max": 2}
    assert (dev["overlap"], test["overlap"]) == ({"train": 1}, {"train": 0, "dev": 1})
    assert "line 5, 'so so', against line 4" in finding(result, "conflicting")
    assert "'mixed'" in finding(result, "train lacks")
    assert "train.csv, line 7" in finding(result, "with no label")


def test_clean_data_has_no_finding(tmp_path):
    lmcli.sample(tmp_path)
    for name, task in (("conll", "ner"), ("reviews", "classify")):
        result = lmcli.inspect(tmp_path / "data" / name)
        assert (result["task"], result["findings"]) == (task, [])


def test_entities_and_ill_formed_tags(tmp_path):
    data = tmp_path / "train.conll"
    data.write_text("Ada B-PER\nByron I-PER\n\nin O\nOslo B-LOC\n\nTo O\nRome I-LOC\n\nBo B-PER\n")
    result = lmcli.inspect(data)
    train = result["splits"]["train"]
    assert (train["labels"], train["tag_scheme"], train["ill_formed_tags"]) == ({"PER": 2, "LOC": 2}, "IOB2", 1)
    assert "I-LOC" in finding(result, "ill-formed")


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("content", "task", "expected"),
    [
        (lines({"text": "a b", "label": 0.5}, {"text": "c d", "label": 2.5}), "classify", {"min": 0.5, "max": 2.5}),
        (lines({"text": "a b", "labels": ["x", "y"]}, {"text": "c d", "labels": ["x"]}), "classify", {"x": 2, "y": 1}),
        (lines(*({"tokens": [word, "b"], "tags": ["DET", "NOUN"]} for word in "ac")), "tag", {"DET": 2, "NOUN": 2}),
        (lines(*({"text": "a", "choices": ["b", word], "label": 1} for word in "cd")), "choice", {"1": 2}),
        (
            lines(
                {"context": "a b", "question": "Who?", "answers": [{"text": "b", "answer_start": 2}]},
                {"context": "a b", "question": "Why?", "answers": []},
            ),
            "qa",
            {"answerable": 1, "unanswerable": 1},
        ),
    ],
    ids=["regression", "multi-label", "tag", "choice", "qa"],
)
def test_each_shape_is_told_and_counted(tmp_path, content, task, expected):
    (data := tmp_path / "train.jsonl").write_text(content)
    result = lmcli.inspect(data)
    train = result["splits"]["train"]
    assert (result["task"], train["examples"], train["duplicates"]) == (task, 2, 0)
    assert expected.items() <= (train.get("labels") or train["scores"]).items()


def test_the_texts_over_the_limit_are_those_that_eval_cuts(toy):
    result = lmcli.inspect(toy["reviews"], model=toy["classify"], max_length=7)
    (split,) = result["splits"].values()
    cut = lmcli.evaluate(toy["reviews"], model=toy["classify"], max_length=7)["protocol"]["truncated"]
    assert 0 < split["over_limit"] == cut < 80
    assert lmcli.inspect(toy["reviews"], model=toy["classify"])["max_length"] == 32


def test_the_unknown_rate(toy, tmp_path):
    tokenizer = lmcli.tokenize_train(toy["corpus"], kind="wordpiece", vocab=100)["path"]
    (data := tmp_path / "train.csv").write_text("text,label\nSo ba,a\nSo 猫,b\n")
    assert lmcli.inspect(data, tokenizer=tokenizer)["splits"]["train"]["unknown_rate"] == 0.25
    facts = lmcli.inspect(tokenizer, text="So 猫")
    assert (facts["algorithm"], facts["texts"][0]["unknown"]) == ("WordPiece", [1])
    assert "So" in facts["first_pieces"]


def test_a_corpus_and_its_shards_agree(toy, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text("So ba ba.\n\nSo ko.\n\nSo  ba ba.\n\n" + "So mi mi. " * 2000 + "\n")
    shards = lmcli.inspect(lmcli.tokenize_corpus(corpus, tokenizer=toy["tokenizer"])["path"])
    result = lmcli.inspect(corpus, tokenizer=toy["tokenizer"])
    assert (result["kind"], result["documents"], result["words"]) == ("corpus", 4, 6008)
    assert result["splits"]["all"]["duplicates"] == 1
    assert (shards["kind"], shards["splits"]) == ("shards", result["splits"])


def test_prose_with_commas_and_quotes_is_a_corpus_and_data_beside_a_model_is_data(tmp_path):
    (prose := tmp_path / "train.txt").write_text('He said, "go\n"Well," she said, and left, for good\nYes, no\n' * 5)
    assert lmcli.inspect(prose)["kind"] == "corpus"
    data = write_files(tmp_path / "data", train_csv="text,label\na b,x\nc d,y\n")
    shutil.copytree(FIXTURES / "model", data / "model")
    assert lmcli.inspect(data)["kind"] == "data"


def test_data_and_a_corpus_come_through_a_pipe():
    data = json.loads(invoke("inspect", "-", stdin="text,label\na b,x\nc d,y\n").stdout)
    corpus = json.loads(invoke("inspect", "-", stdin="One line of prose.\nAnd then another.\n").stdout)
    assert ([split["examples"] for split in data["splits"].values()], corpus["documents"]) == ([2], 2)


def test_a_tokenizer_shows_its_first_merges_and_splits_a_text(toy):
    result = lmcli.inspect(toy["tokenizer"], text="So baq")
    stored = json.loads((toy["tokenizer"] / "tokenizer.json").read_text())["model"]["merges"]
    assert result["merges"] == [[part.replace("Ġ", " ") for part in pair] for pair in stored[:20]]
    assert (result["texts"][0]["tokens"], result["texts"][0]["tokens_per_word"]) == (["So", "Ġba", "q"], 1.5)
    assert result["tokens_per_word"] > 1 and result["lowercase"] is False


def test_a_model_shows_its_shape_scores_and_lineage(toy):
    result, stored = lmcli.inspect(toy["ner"]), json.loads((toy["ner"] / "lmcli.json").read_text())["result"]
    assert (result["shape"]["layers"], result["shape"]["width"]) == (1, 64)
    assert (result["parameters"], result["metrics"]) == (stored["parameters"], stored["metrics"])
    assert [(stage["task"], stage["steps"]) for stage in result["lineage"]] == [("mlm", 40), ("ner", 60)]
    assert "B-PER" in result["labels"]


def test_a_parent_that_was_replaced_is_not_described(toy, tmp_path):
    for name in ("mlm", "ner"):
        shutil.copytree(toy[name], tmp_path / name)

    manifest = json.loads((path := tmp_path / "ner" / "lmcli.json").read_text())
    manifest["settings"]["model"] = "mlm"  # as typed in another working folder
    path.write_text(json.dumps(manifest))
    assert lmcli.inspect(tmp_path / "ner")["lineage"][0]["path"] == str(tmp_path / "mlm")
    shutil.copytree(toy["nsp"], tmp_path / "mlm", dirs_exist_ok=True)
    assert lmcli.inspect(tmp_path / "ner")["lineage"][0] == {"path": "mlm"}


def test_a_published_model_counts_no_buffer_and_a_tied_matrix_once(toy, tmp_path):
    folder = shutil.copytree(toy["clm"], tmp_path / "published", ignore=shutil.ignore_patterns("lmcli.json"))
    weights = load_file(folder / "model.safetensors")
    surplus = {"lm_head.weight": weights["model.embed_tokens.weight"], "position_ids": np.arange(9)[None]}
    save_file(weights | surplus | {"attn.bias": np.ones((1, 1, 4, 4), "f4")}, folder / "model.safetensors")
    expected = json.loads((toy["clm"] / "lmcli.json").read_text())["result"]["parameters"]
    assert lmcli.inspect(folder)["parameters"] == expected


def test_an_unfinished_run_with_and_without_a_checkpoint(tmp_path):
    run = shutil.copytree(FIXTURES / "unfinished", tmp_path / "run")
    result = lmcli.inspect(run)
    assert (result["finished"], result["training"]["steps"], result["training"]["planned_steps"]) == (False, 1, 4)
    checkpoint = lmcli.inspect(result["checkpoints"][0])
    assert (checkpoint["kind"], checkpoint["parameters"]) == ("checkpoint", result["parameters"])
    assert checkpoint["metrics"]["mask_loss"] == pytest.approx(2.5953716)
    shutil.rmtree(run / "checkpoints")
    (run / "metrics.jsonl").unlink()
    result = lmcli.inspect(run)
    assert (result["shape"], result["training"]["steps"], result["metrics"]) == ({"layers": 1, "width": 16}, 0, {})
    assert [stage["finished"] for stage in lmcli.inspect(tmp_path)["stages"]] == [False]


@pytest.mark.parametrize(
    ("path", "options", "cause"),
    [
        ("absent.csv", {}, "no such file"),
        ("model", {"label_column": "2"}, "--label-column does not apply"),
        ("model/config.json", {}, "Name the folder"),
        ("corpus.txt", {"text": "a"}, "--text does not apply"),
        ("corpus.txt", {"max_length": 8}, "needs --model"),
        ("corpus.txt", {"task": "classify"}, "label"),
        ("corpus.txt", {"model": FIXTURES / "unfinished"}, "no finished model"),
    ],
)
def test_what_does_not_apply_is_refused(path, options, cause):
    with pytest.raises(InputError, match=cause):
        lmcli.inspect(FIXTURES / path, **options)


def test_neither_inspect_nor_a_report_of_curves_imports_torch(tmp_path):
    calls = [f"inspect('{FIXTURES / name}')" for name in ("model", "tokenizer", "shards", "unfinished")]
    calls.append(f"inspect('{FIXTURES / 'predictions.jsonl'}', model='{FIXTURES / 'model'}')")
    calls += [f"report('{FIXTURES}', out='{tmp_path / 'r.html'}', mistakes=0, overwrite=True)"] * 2
    script = "import sys, lmcli;" + "".join(f"lmcli.{call};" for call in calls) + "print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "task", "counts"),
    [
        ("mrpc", "classify", {"train": 3668, "dev": 408}),
        ("wikigold", "ner", {"train": 1696}),
        ("wikitext-103-head", None, {"all": 154}),
        ("xquad-en", "qa", {"train": 1190}),
    ],
)
def test_public_data_sets(real_data, name, task, counts):
    result = lmcli.inspect(real_data / name)
    assert (result.get("task"), {name: split["examples"] for name, split in result["splits"].items()}) == (task, counts)
