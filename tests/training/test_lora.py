"""`--lora` from the command to its folders, and adapters as `--model`."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import lmcli
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from lmcli.model.files.stored import StoredModel
from lmcli.store.manifest import read_manifest
from lmcli.training import compiled
from tests import toy as toys
from tests.model.oracle import their_model
from tests.store.mock_hub import hub  # noqa: F401
from tests.training.short_runs import finetune, logged, names_in, pretrain, stopping_at, weights

# ruff: noqa: F811

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TEXTS = ["So ba ze ra", "So fo ko ni ni"]
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors", "lmcli.json", "merged_config.json"]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]


def onward(toy, out, objective="clm", **options):
    shape = dict.fromkeys(("layers", "width", "tokenizer"))
    return pretrain(toy, out, objective, **{"model": toy[objective], "lora": 4} | shape | options)


def assert_same_model(one, other):
    first, second = (StoredModel.open(folder) for folder in (one, other))
    assert first.config == second.config
    torch.testing.assert_close(first.network.state_dict(), second.network.state_dict(), atol=1e-6, rtol=0)
    assert first.tokenizer.fingerprint == second.tokenizer.fingerprint


@pytest.fixture(scope="module")
def tuned(toy, tmp_path_factory):
    out = tmp_path_factory.mktemp("lora") / "run"
    return out, finetune(toy, out, lora=4, steps=60, lr=1e-2)


def test_the_result_is_a_merged_model_that_has_learned_with_its_adapter_beside_it(toy, tuned):
    out, result = tuned
    assert result["metrics"]["accuracy"] == 1
    assert names_in(out / "adapter") == ADAPTER_FILES + TOKENIZER_FILES
    assert lmcli.evaluate(model=out)["metrics"] == result["metrics"]
    assert lmcli.evaluate(model=out / "adapter")["metrics"] == pytest.approx(result["metrics"], abs=1e-5)
    assert result["parameters"] == lmcli.inspect(out)["parameters"]
    assert "LoRA of rank 4" in (out / "README.md").read_text()
    base, merged = (StoredModel.open(folder).network.transformer.state_dict() for folder in (toy["mlm"], out))
    for name, weight in merged.items():
        is_projection = "blocks" in name and weight.dim() == 2
        assert torch.linalg.matrix_rank(torch.atleast_2d(weight - base[name]), atol=1e-5) == 4 * is_projection


def test_factors_take_a_higher_rate_than_the_head(toy, tmp_path):
    usual, plan = (finetune(toy, tmp_path / "run", dry_run=True, lora=rank)["plan"] for rank in (None, 4))
    assert plan["lr"] > plan["lr"] * plan["whole_lr_scale"] == pytest.approx(usual["lr"])


def test_transformers_and_peft_give_our_scores(tuned):
    out, _ = tuned
    merged = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(out / "adapter")
    inputs = transformers.AutoTokenizer.from_pretrained(out / "adapter")(TEXTS[0], return_tensors="pt")
    score = lmcli.load(out).predict(TEXTS[0])["score"]
    assert [model(**inputs).logits.softmax(-1).max().item() for model in (merged, adapted)] == pytest.approx(
        [score] * 2, abs=1e-4
    )


@pytest.mark.parametrize(
    ("task", "write", "base", "options"),
    [
        ("classify", toys.write_reviews, "clm", {"lm_weight": 0.5}),
        ("classify", toys.write_scores, "nsp", {"precision": "bf16"}),
        ("classify", toys.write_label_sets, "mlm", {"head": "bilstm", "activation_checkpointing": True}),
        ("ner", toys.write_entities, "classify", {"optimizer": "muon"}),
        ("tag", toys.write_tagged_words, "clm", {}),
        ("qa", toys.write_questions, "nsp", {}),
        ("choice", toys.write_choices, "clm", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_for_every_task_the_adapter_is_the_merged_model(toy, tmp_path, task, write, base, options):
    suffix = {toys.write_label_sets: "csv", toys.write_entities: "conll"}.get(write, "jsonl")
    finetune(toy, out := tmp_path / "run", task, write(tmp_path / f"data.{suffix}"), model=toy[base], lora=2, **options)
    assert_same_model(out, out / "adapter")
    assert all(own.any() for name, own in load_file(out / "adapter/adapter_model.safetensors").items() if "_B" in name)


def test_an_encoder_decoder_trains_both_stacks_and_is_not_compiled(toy, tmp_path, messages):
    tokenizer = Tokenizer.load(toy["clm"])
    their_model("t5", "lm", vocab_size=tokenizer.vocab_size).save_pretrained(base := tmp_path / "t5")
    tokenizer.save(base)
    data = toys.write_records(tmp_path / "data.jsonl", ({"text": f"So {n}", "target": "ba"} for n in range(20)))
    finetune(toy, out := tmp_path / "run", "seq2seq", data, model=base, lora=2, compile="on", optimizer="muon")
    assert "Step: eager (an encoder-decoder is not compiled)." in messages
    tensors = load_file(out / "adapter/adapter_model.safetensors")
    settings = [StoredModel.open(folder).config.generation for folder in (out / "adapter", out, base)]
    assert settings[1].items() >= settings[0].items() and settings[0] != settings[2]
    assert {name.split(".")[2] for name, own in tensors.items() if "_B" in name and own.any()} == {"encoder", "decoder"}
    assert_same_model(out, out / "adapter")


def test_pretraining_onward_trains_the_factors_alone(toy, tmp_path):
    corpus = tmp_path / "other.txt"
    corpus.write_text("So ba ko mi tu ze ra fo ni.\n" * 200)
    before = lmcli.evaluate(corpus, model=toy["clm"])["metrics"]["loss"]
    onward(toy, out := tmp_path / "run", corpus=corpus, steps=30, lr=1e-2)
    assert lmcli.evaluate(corpus, model=out / "adapter")["metrics"]["loss"] < before / 2
    assert all(".lora_" in name for name in load_file(out / "adapter/adapter_model.safetensors"))
    assert_same_model(out, out / "adapter")


def test_a_fitted_head_reads_the_mean_and_few_examples_leave_the_lower_layers_alone(toy, tmp_path):
    pretrain(toy, base := tmp_path / "base", layers=2, arch="bert", steps=2)
    (base / "pooling").mkdir()
    (base / "pooling" / "config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    (base / "modules.json").write_text(json.dumps([{"type": "models.Pooling", "path": "pooling"}]))
    finetune(toy, out := tmp_path / "run", model=base, lora=2)
    assert StoredModel.open(out).config.pooling == "normed_mean"
    assert_same_model(out, out / "adapter")
    adapted = {name.split(".")[5] for name in load_file(out / "adapter/adapter_model.safetensors") if ".lora_" in name}
    assert adapted == {"1"}


@pytest.mark.parametrize(
    ("train", "options"),
    [
        (onward, {"dropout": 0.1}),
        (onward, {"objective": "nsp", "optimizer": "muon"}),
        (finetune, {"lora": 4, "eval_every": 2, "precision": "bf16"}),
    ],
)
def test_a_broken_run_ends_as_an_unbroken_one(toy, tmp_path, train, options):
    train(toy, whole := tmp_path / "whole", **options)
    with stopping_at(3):
        train(toy, broken := tmp_path / "broken", **options)
    assert "model.safetensors" not in names_in(checkpoint := broken / "checkpoints" / "step-000003")
    assert not any(
        "tokens" in name or name.endswith("qkv.weight") for name in load_file(checkpoint / "training.safetensors")
    )
    assert lmcli.inspect(broken)["adapter"]["rank"] == 4
    assert lmcli.evaluate(model=checkpoint)["metrics"]["loss"] > 0
    train(toy, broken, resume=True, **options)
    assert (weights(broken), logged(broken), names_in(broken)) == (weights(whole), logged(whole), names_in(whole))
    assert len({(run / "adapter" / "adapter_model.safetensors").read_bytes() for run in (whole, broken)}) == 1


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_goes_on_with_any_ranks_and_a_moved_base_but_not_with_another(toy, tmp_path, ranks):
    onward(toy, whole := tmp_path / "whole")
    with stopping_at(3):
        onward(toy, broken := tmp_path / "broken", model=shutil.copytree(toy["clm"], tmp_path / "first"))
    with pytest.raises(InputError, match="the starting model has changed"):
        onward(toy, broken, model=whole / "adapter", resume=True)
    onward(toy, broken, model=(tmp_path / "first").rename(tmp_path / "moved"), resume=True, procs=ranks, device="cpu")
    found, wanted = (StoredModel.open(run / "adapter") for run in (broken, whole))
    assert found.base == tmp_path / "moved"
    torch.testing.assert_close(found.network.state_dict(), wanted.network.state_dict(), atol=1e-4, rtol=0)


def test_the_base_is_found_in_a_moved_project_and_must_be_the_same(toy, tmp_path):
    shutil.copytree(toy["clm"], tmp_path / "old" / "base")
    onward(toy, tmp_path / "old" / "run", model=tmp_path / "old" / "base")
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert_same_model(new / "run", new / "run" / "adapter")
    shutil.copy(new / "run" / "model.safetensors", new / "base")
    with pytest.raises(InputError, match="has other weights than those that the adapter was trained on"):
        lmcli.load(new / "run" / "adapter")


def test_trials_and_a_compiled_step_train_factors_too(toy, tmp_path, monkeypatch):
    options = {"lora": 2, "dropout": 0}
    alone = finetune(toy, tmp_path / "alone", seed=0, **options)
    seeds = finetune(toy, tmp_path / "seeds", seeds=[1, 0], **options)["seeds"]
    assert seeds[1]["metrics"] == pytest.approx(alone["metrics"], abs=1e-4)
    assert finetune(toy, tmp_path / "folds", folds=2, **options)["folds"] == 2
    assert_same_model(tmp_path / "folds", tmp_path / "folds" / "adapter")
    monkeypatch.setattr(compiled, "BACKEND", "aot_eager")
    losses = [onward(toy, tmp_path / mode, compile=mode, lr=1e-2)["metrics"]["loss"] for mode in ("on", "off")]
    assert read_manifest(tmp_path / "on").settings["compile"]["used"]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_an_adapter_is_trained_onward_or_distilled_like_any_model(toy, tuned, tmp_path):
    adapter = tuned[0] / "adapter"
    finetune(toy, tmp_path / "again", model=adapter, lora=2)
    assert_same_model(tmp_path / "again", tmp_path / "again" / "adapter")
    assert lmcli.inspect(tmp_path / "again" / "adapter")["adapter"] == {"base": str(toy["mlm"].resolve()), "rank": 2}
    lmcli.distill(toy["reviews"], model=adapter, student=adapter, steps=2, out=tmp_path / "student")
    assert "adapter" not in names_in(tmp_path / "student")


def test_their_adapter_comes_from_the_hub_with_its_bases_tokenizer(toy, tmp_path, hub):
    def files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "lmcli.json"}

    commit = hub.publish("people/base", files(toy["clm"]))
    base = transformers.AutoModelForCausalLM.from_pretrained(toy["clm"])
    base.name_or_path = "people/base"
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    hub.publish("people/adapter", files(tmp_path / "theirs"))
    model.merge_and_unload().save_pretrained(merged := shutil.copytree(toy["clm"], tmp_path / "merged"))
    assert_same_model("people/adapter", merged)
    assert lmcli.inspect("people/adapter")["adapter"] == {"base": "people/base", "rank": 8}
    onward(toy, tmp_path / "run", model="people/adapter")
    entries = json.loads((tmp_path / "run" / "adapter" / "adapter_config.json").read_text())
    assert (entries["base_model_name_or_path"], entries["revision"]) == ("people/base", commit)
    assert_same_model(tmp_path / "run", tmp_path / "run" / "adapter")


def test_int8_follows_an_adapters_base(toy, tmp_path):
    onward(toy, tmp_path / "run", model=shutil.copytree(toy["clm"], tmp_path / "base"), lr=1e-2)
    (adapter := tmp_path / "run" / "adapter").joinpath("lmcli.json").unlink()  # as peft's own, which note no hash
    lmcli.load(adapter, precision="int8")
    shutil.copy(tmp_path / "run" / "model.safetensors", tmp_path / "base")
    lmcli.load(adapter, precision="int8")
    assert len(list((tmp_path / "user-cache").glob("int8-*"))) == 2


def test_an_adapter_beside_whole_weights_is_not_applied_again(tuned, tmp_path, messages):
    both = shutil.copytree(tuned[0], tmp_path / "both")
    for name in ADAPTER_FILES[:2]:
        shutil.copy(both / "adapter" / name, both)
    assert_same_model(both, tuned[0])
    assert "the adapter beside it is not applied" in messages[0]


def test_only_lmclis_own_adapter_is_replaced(toy, tuned, tmp_path):
    out = shutil.copytree(tuned[0], tmp_path / "run")
    finetune(toy, out, overwrite=True, lora=2)
    assert_same_model(out, out / "adapter")
    finetune(toy, out, overwrite=True)
    assert "adapter" not in names_in(out)
    (mine := out / "adapter" / "adapter_config.json").parent.mkdir()
    mine.write_text("mine")
    finetune(toy, out, overwrite=True)
    with pytest.raises(InputError, match="was not written by lmcli, and the adapter needs its name"):
        finetune(toy, out, overwrite=True, lora=2)
    assert mine.read_text() == "mine"


def test_a_base_is_not_replaced_by_what_needs_it(toy, tmp_path):
    base = shutil.copytree(toy["mlm"], tmp_path / "base")
    finetune(toy, tmp_path / "run", model=base, lora=2)
    for model in (base, tmp_path / "run" / "adapter"):
        with pytest.raises(InputError, match="is the base that the new adapter will need"):
            finetune(toy, base, model=model, lora=2, overwrite=True)
    assert weights(base) == weights(toy["mlm"])


@pytest.mark.parametrize(
    ("train", "options", "cause"),
    [
        (finetune, {"lora": 4, "freeze": True}, "--lora and --freeze each say which weights are trained"),
        (finetune, {"lora": 4, "from_scratch": True}, "--from-scratch has none"),
        (finetune, {"lora": 0}, "--lora must be at least 1"),
        (finetune, {"lora": 65}, "over this model's width, 64"),
        (pretrain, {"lora": 4}, "Name one with --model"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(toy, tmp_path, train, options, cause):
    with pytest.raises(InputError, match=cause):
        train(toy, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_run_without_lora_leaves_the_base_of_the_adapter_that_it_reads(toy, tmp_path):
    base = shutil.copytree(toy["clm"], tmp_path / "base")
    onward(toy, tmp_path / "run", model=base)
    with pytest.raises(InputError, match="adapter needs, so it must stay"):
        onward(toy, base, model=tmp_path / "run/adapter", lora=None, overwrite=True)
