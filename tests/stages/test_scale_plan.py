import json
import shlex
import subprocess
import sys

import pytest

import lmcli
from lmcli.errors import InputError
from lmcli.scaling.laws import CHINCHILLA
from tests.cli.test_shell import invoke
from tests.scaling.runs import TRUTH, noisy_points, write_runs, write_table
from tests.toy import write_topic_corpus


@pytest.fixture
def plan(toy):
    return lambda **options: lmcli.scale_plan(toy["corpus"], tokenizer=toy["tokenizer"], **options)


@pytest.fixture
def steady_machine(monkeypatch):
    for module in ("scale.machine", "train.pretrain"):
        monkeypatch.setattr(f"lmcli.stages.{module}.measure_flops", lambda hardware: 1e11)


def run_as_printed(command, *more):
    *earlier, last = (shlex.split(part)[1:] for part in command.split(" | "))
    outcome = invoke(*last, *more, stdin=invoke(*earlier[0]).stdout if earlier else None)
    assert outcome.exit_code == 0, outcome.output
    return json.loads(outcome.stdout)


def test_flops_alone_give_each_laws_optimum_without_torch():
    script = "import json, sys, lmcli; print(json.dumps([lmcli.scale_plan(flops='1e21'), 'torch' in sys.modules]))"
    result, has_torch = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True).stdout)
    assert not has_torch
    assert 19 < result["laws"]["chinchilla"]["tokens_per_parameter"] < 23 and result["laws"]["chinchilla"]["in_range"]
    assert result["laws"]["kaplan"]["counted"] == "non-embedding"
    assert 6 * result["run"]["parameters"] * result["run"]["tokens"] == pytest.approx(1e21, rel=0.01)


def test_the_command_runs_as_printed_where_there_is_no_tokenizer_yet(tmp_path):
    result = lmcli.scale_plan(write_topic_corpus(tmp_path / "my corpus.txt"), vocab=280, documents="line")
    model = run_as_printed(result["command"])
    assert result["corpus"]["estimated"] and model["parameters"] == pytest.approx(result["run"]["parameters"], rel=0.01)


@pytest.mark.parametrize(("objective", "tokens"), [("clm", "1M"), ("clm", "50M"), ("mlm", "150M")])
def test_pretrain_by_itself_takes_the_planned_shape(plan, toy, objective, tokens):
    result = plan(objective=objective, tokens=tokens)
    own = lmcli.pretrain(objective, toy["corpus"], tokenizer=toy["tokenizer"], tokens=tokens, dry_run=True)
    assert "{layers}x{width}".format(**own["shape"]) == result["run"]["size"]
    assert (result["corpus"]["tokens"], result["corpus"]["enough"]) == (own["corpus_tokens"], False)
    printed = run_as_printed(result["command"], "--dry-run")
    assert (printed["shape"], printed["plan"]) == (own["shape"], own["plan"])


def test_a_time_is_planned_as_pretrain_would_spend_it(toy, steady_machine):
    result = lmcli.scale_plan(time="12h", vocab=lmcli.inspect(toy["tokenizer"])["vocab_size"], device="cpu")
    own = lmcli.pretrain("clm", toy["corpus"], tokenizer=toy["tokenizer"], time="12h", device="cpu", dry_run=True)
    assert "{layers}x{width}".format(**own["shape"]) == result["run"]["size"] != "2x128"
    assert result["run"]["tokens"] == pytest.approx(own["estimated_steps"] * 16 * 128, rel=0.02)
    assert result["command"].endswith("--time 12h --device cpu")


def test_a_corpus_alone_is_one_pass(plan):
    result = plan()
    tokens = result["corpus"]["tokens"]
    assert result["laws"]["chinchilla"]["parameters"] == round(CHINCHILLA.parameters_for(tokens))
    assert result["command"].endswith("--size tiny --epochs 1") and not result["laws"]["chinchilla"]["in_range"]


def test_a_corpus_too_small_for_the_budget_shortens_the_run_and_says_so(plan):
    result = plan(flops=1e18)
    assert not result["corpus"]["enough"] and result["corpus"]["passes"] > 1000
    assert (result["run"]["size"], result["run"]["passes"]) == ("2x128", pytest.approx(6, rel=0.01))
    assert any("stops at 6 passes" in note for note in result["notes"])


def test_a_fitted_law_is_followed_from_its_file_or_its_runs(tmp_path):
    lmcli.scale_fit(write_table(tmp_path / "runs.csv", noisy_points(0)), out=tmp_path / "law.json")
    for law in (tmp_path / "law.json", write_runs(tmp_path / "grid")):
        result = lmcli.scale_plan(flops=1e18, law=law)
        size, loss = (result["laws"]["fitted"][key] for key in ("parameters", "loss"))
        nearby = [TRUTH.loss(size * factor, 1e18 / 6 / size / factor) for factor in (0.98, 1, 1.02)]
        assert min(nearby) == nearby[1] == pytest.approx(loss, rel=1e-4) and result["law"] == "fitted"
    assert result["command"].startswith("lmcli pretrain mlm")
    with pytest.raises(InputError, match="is a law of mlm"):
        lmcli.scale_plan(flops=1e18, law=law, objective="clm")


def test_another_law_says_what_pretrain_would_take():
    result = lmcli.scale_plan(flops=1e16, law="kaplan", vocab=8000)
    own = lmcli.scale_plan(tokens=result["run"]["tokens"], vocab=8000)["run"]["size"]
    assert own != result["run"]["size"] and any(f"would take {own}" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "nothing to plan for"),
        ({"epochs": 2}, "nothing to plan for"),
        ({"flops": "lots"}, "--flops takes"),
        ({"flops": "inf"}, "--flops takes"),
        ({"flops": 1e18, "time": "1h"}, "choose one"),
        ({"flops": 1e18, "law": "moore"}, "--law is chinchilla"),
        ({"flops": 1e18, "encoding": "utf-8"}, "--encoding is about a corpus"),
        ({"flops": 1e18, "arch": "modernbert"}, "reads in both directions"),
    ],
)
def test_bad_budgets_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        lmcli.scale_plan(**options)


def test_a_flag_without_a_value_is_printed_without_one(toy):
    result = lmcli.scale_plan(toy["corpus"], tokenizer=toy["tokenizer"], keep_line_breaks=True, device="cpu")
    assert result["command"].endswith("--keep-line-breaks --device cpu")


def test_a_time_on_a_cpu_buys_a_larger_model_than_chinchillas(steady_machine):
    fast, paper = (lmcli.scale_plan(time="1h", device="cpu", recipe=recipe) for recipe in ("fast", "paper"))
    assert (fast["laws"]["chinchilla"]["size"], paper["run"]["size"], fast["run"]["size"]) == (
        "2x128",
        "2x128",
        "3x192",
    )
    assert 7.2 < fast["run"]["tokens"] / fast["run"]["non_embedding_parameters"] < 30
    assert any("takes 3x192" in note for note in fast["notes"])
