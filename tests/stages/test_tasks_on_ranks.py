"""Each kind of training gives on two ranks, sharded or not, what it gives on one."""

import pytest

import lmcli
from lmcli.training import compiled
from tests import toy as toys
from tests.stages.test_zero_shot import save_model
from tests.training.ranks import on_ranks
from tests.training.short_runs import logged, pretrain


def write_answers(path):
    return toys.write_records(path, [{"text": f"So {a} {b}", "target": b} for a in toys.TOPICS for b in toys.TOPICS])


FINETUNINGS = {
    "regression": ("classify", "mlm", toys.write_scores, {}),
    "multi-label": ("classify", "mlm", toys.write_label_sets, {"multi_label": "|"}),
    "class weights": ("classify", "mlm", toys.write_reviews, {"class_weights": True}),
    "folds": ("classify", "mlm", toys.write_reviews, {"folds": 2}),
    "lora": ("classify", "clm", toys.write_reviews, {"lora": 4, "save_every": 2}),
    "frozen bilstm": ("tag", "mlm", toys.write_tagged_words, {"freeze": True, "head": "bilstm"}),
    "compiled tagger": ("tag", "mlm", toys.write_tagged_words, {"compile": "on"}),
    "qa": ("qa", "mlm", toys.write_questions, {}),
    "choice by a decoder": ("choice", "clm", toys.write_choices, {"lm_weight": 0.5}),
    "encoder-decoder": ("seq2seq", "t5", write_answers, {"activation_checkpointing": True}),
}
PRETRAININGS = {
    "nsp": {"objective": "nsp", "layers": 2, "micro_batch_tokens": 40},
    "compiled and recomputed": {"layers": 3, "compile": "on", "activation_checkpointing": True},
    "fp16": {"precision": "fp16", "optimizer": "adamw"},
    "onward": {"model": "mlm", "tokenizer": None, "layers": None, "width": None},
}


def train(folder, toy, name, shard=False):
    compiled.BACKEND, out = "aot_eager", folder / f"{name}-{shard}"
    common = {"steps": 6, "batch": 5, "dropout": 0.0, "device": "cpu", "shard": shard}
    if name in PRETRAININGS:
        options = PRETRAININGS[name]
        result = pretrain(toy, out, **common | options | {"model": toy.get(options.get("model"))})
    else:
        task, start, _, options = FINETUNINGS[name]
        result = lmcli.finetune(task, toy[name], model=toy[start], out=out, **common | options)
    return result


def train_all(folder, toy, shard):
    names = [name for name in (*PRETRAININGS, *FINETUNINGS) if not (shard and name == "frozen bilstm")]
    return {name: train(folder, toy, name, shard) for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_two_ranks_train_and_score_as_one_does(shard, toy, tmp_path, monkeypatch, subtests):
    monkeypatch.setattr(compiled, "BACKEND", compiled.BACKEND)
    toy = toy | {"t5": save_model(tmp_path / "t5", "t5", "lm")}
    for name, (_, _, write, _) in FINETUNINGS.items():
        toy[name] = write(tmp_path / (f"{name}.csv" if write is toys.write_label_sets else f"{name}.jsonl"))
    for name, two in on_ranks(2, tmp_path / "two", train_all, toy, shard)[0].items():
        with subtests.test(name):
            one, tolerance = train(tmp_path, toy, name), 1e-2 if name == "fp16" else 1e-3
            assert two["tokens"] == one["tokens"]
            assert two["metrics"] == pytest.approx(one["metrics"], abs=1e-3, rel=tolerance * (name == "fp16"))
            runs = tmp_path / "two" / f"{name}-{shard}", tmp_path / f"{name}-False"
            found, wanted = ([entry["loss"] for entry in logged(run)] for run in runs)
            assert found == pytest.approx(wanted, abs=tolerance)
            if name not in PRETRAININGS and name != "folds":
                assert lmcli.evaluate(model=runs[0])["metrics"] == pytest.approx(two["metrics"], abs=1e-4)
