"""What the fast recipe does only on a CPU."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

import lmcli
from tests.toy import write_topic_corpus
from tests.training.short_runs import logged, pretrain, stopping_at, weights

NARROW = {"width": 16, "heads": 1, "device": "cpu"}  # for which the toy vocabulary is large


def settings(folder):
    return json.loads((Path(folder) / "lmcli.json").read_text())["settings"]


@pytest.mark.parametrize(("objective", "loss"), [("mlm", "mask_loss"), ("clm", "loss")])
def test_a_sampled_softmax_trains_a_model_for_the_whole_one(toy, tmp_path, objective, loss):
    pretrain(toy, tmp_path / "run", objective, steps=200, batch=8, **NARROW)
    assert settings(tmp_path / "run")["candidates"] == 128
    report = lmcli.evaluate(write_topic_corpus(tmp_path / "unseen.txt", seed=1), model=tmp_path / "run")
    assert report["metrics"][loss] < report["baseline"][loss] - 1


@pytest.mark.parametrize("objective", ["mlm", "nsp"])
def test_candidates_follow_from_the_step_alone(toy, tmp_path, objective):
    pretrain(toy, tmp_path / "whole", objective, **NARROW)
    with stopping_at(3):
        pretrain(toy, tmp_path / "broken", objective, **NARROW)
    pretrain(toy, tmp_path / "broken", objective, resume=True, **NARROW)
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")
    pretrain(toy, tmp_path / "in-parts", objective, micro_batch_tokens=40, **NARROW)
    whole, in_parts = ([entry["loss"] for entry in logged(tmp_path / name)] for name in ("whole", "in-parts"))
    assert in_parts == pytest.approx(whole, abs=1e-4)


def test_the_paper_a_compiled_step_and_a_small_vocabulary_take_the_whole_softmax(toy):
    for options in ({"recipe": "paper"}, {"compile": "on"}, {"width": 64}):
        assert not pretrain(toy, None, dry_run=True, **NARROW | options).get("candidates")
    assert not lmcli.pretrain("mlm", toy["corpus"], model=toy["mlm"], dry_run=True).get("candidates")


def test_embeddings_learn_slowly_only_after_a_head_start(toy, tmp_path):
    options = {"width": 128, "weight_decay": 0.0, "warmup": 0, "steps": 1, "device": "cpu"}
    moved = [pretrain(toy, tmp_path / str(lr), lr=lr, **options)["path"] for lr in (0.01, 0.02)]
    first, second = (load_file(Path(folder) / "model.safetensors") for folder in moved)
    # Adam's first step is the rate, whatever the gradient.
    steps = {name: (first[name] - second[name]).abs().max().item() for name in first}
    assert steps["model.embeddings.tok_embeddings.weight"] == pytest.approx(0.15 * 0.01, rel=0.01)
    assert steps["model.final_norm.weight"] == pytest.approx(0.01, rel=0.01)
    for other in ({"width": 64}, {"arch": "bert"}, {"optimizer": "adamw"}):
        assert pretrain(toy, None, dry_run=True, **options | other)["plan"]["embedding_lr_scale"] == 1


def test_a_sweep_that_began_without_the_tuning_ends_without_it(toy, tmp_path):
    options = {"tokenizer": toy["tokenizer"], "sizes": "1x16", "batch": 4, "max_length": 32, "device": "cpu"}
    lmcli.scale_sweep("clm", toy["corpus"], tokens=250, out=tmp_path / "sweep", **options)
    manifest = json.loads((path := tmp_path / "sweep" / "lmcli.json").read_text())
    del manifest["settings"]["tuned_for_cpu"]
    path.write_text(json.dumps(manifest))
    lmcli.scale_sweep("clm", toy["corpus"], tokens="250,500", out=tmp_path / "sweep", resume=True, **options)
    assert [settings(tmp_path / "sweep" / name).get("candidates") for name in ("1x16-250", "1x16-500")] == [128, None]
