"""Every task through lmcli's public functions, on fake CUDA tensors. Not named test_*, so `make test` leaves it."""

import json
from functools import partial

import pytest
import torch

import lmcli
from lmcli import events
from lmcli.kernels.attention.backends import AttentionChoice
from lmcli.tasks.objectives import OBJECTIVES
from lmcli.tasks.registry import task_modules
from tests import toy as data
from tests.cuda_check.card import stand_in_card
from tests.cuda_check.inductor import compiling_only
from tests.cuda_check.tensors import fake_cuda
from tests.gpu.families import SHAPES, write_random_model

if not torch.version.cuda:
    pytest.exit(f"torch {torch.__version__} is not a CUDA build. Name a VENV that has one.", returncode=1)

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")

BACKENDS = ["triton", "torch-flash", "torch"]
TEXT = "So ba ko mi"
QUERIES = {
    "mlm": {"text": "So [MASK] ba"},
    "nsp": {"text": TEXT, "text_pair": "So ko."},
    "clm": {"text": TEXT, "max_new_tokens": 3},
    "qa": {"text": TEXT, "question": "So mi"},
    "choice": {"text": TEXT, "choice": ["So ba", "So ko"]},
    "seq2seq": {"text": TEXT, "max_new_tokens": 3},
}
WRITERS = {
    "classify": data.write_reviews,
    "ner": data.write_entities,
    "tag": data.write_tagged_words,
    "qa": data.write_questions,
    "choice": data.write_choices,
    "seq2seq": lambda path: data.write_records(
        path, [{"text": TEXT + " ko" * n, "target": "So ko"} for n in range(20)]
    ),
}


@pytest.fixture
def backend():
    return "triton"


@pytest.fixture(scope="module")
def biased(toy, tmp_path_factory):
    """A model of each family that has a position bias."""
    return {family: write_random_model(tmp_path_factory.mktemp(family), family, toy["tokenizer"]) for family in SHAPES}


@pytest.fixture(autouse=True)
def own_kernels(toy, backend, monkeypatch):
    """Runs the test on the stand-in card. Gives the names of lmcli's Triton kernels that were compiled."""
    # Kernels are chosen by their errors and their times, and fake tensors have neither.
    monkeypatch.setattr(
        "lmcli.kernels.attention.backends._fastest_sound", lambda *_: AttentionChoice(backend, "under test")
    )
    monkeypatch.setattr("lmcli.kernels.loss.operator.kernel_error", lambda *_: 0.0)
    with events.listening(fail_on_fallback), stand_in_card() as kernels, fake_cuda() as mode:
        yield kernels
    assert mode.operators_on_card & {"aten::mm", "aten::addmm", "aten::linear"}, "no product ran on the card"


def fail_on_fallback(event):
    """lmcli gets past a compiler or a kernel that fails, and only warns."""
    if isinstance(event, events.Message) and any(words in event.text for words in ("Compiling failed", "slower")):
        pytest.fail(event.text)


def pretrain(toy, objective, **options):
    settings = {"tokenizer": toy["tokenizer"], "steps": 2, "batch": 8, "device": "cuda", **data.SMALL, "layers": 2}
    return lmcli.pretrain(objective, toy["corpus"], **settings | options)["path"]


def finetune(toy, task, path, **options):
    settings = {"model": toy["clm" if task == "seq2seq" else "mlm"], "steps": 2, "device": "cuda"}
    return lmcli.finetune(task, path, **settings | options)["path"]


def evaluate_and_predict(model, task):
    assert lmcli.evaluate(model=model, device="cuda")["metrics"]
    (answer,) = lmcli.predict(model=model, task=task, device="cuda", **QUERIES.get(task, {"text": TEXT}))
    assert answer["prediction"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_pretraining(toy, objective, backend, own_kernels):
    evaluate_and_predict(pretrain(toy, objective), objective)
    attention = {"forward", "backward_queries", "backward_keys"} if backend == "triton" else set()
    assert own_kernels == {"differentiate", *attention}


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        ("mlm", {"arch": "modernbert"}),
        ("mlm", {"activation_checkpointing": True}),
        ("nsp", {"recipe": "paper"}),
        ("clm", {"arch": "gpt1", "precision": "fp16"}),
    ],
    ids=str,
)
def test_other_ways_to_pretrain(toy, objective, options):
    evaluate_and_predict(pretrain(toy, objective, **options), objective)


@pytest.mark.parametrize("task", task_modules("finetune"))
def test_finetuning(toy, task, tmp_path):
    path = WRITERS[task](tmp_path / ("data.conll" if task == "ner" else "data.jsonl"))
    evaluate_and_predict(finetune(toy, task, path), task)


@pytest.mark.parametrize(
    ("task", "write", "name", "options"),
    [
        ("classify", data.write_scores, "scores.jsonl", {}),
        ("classify", data.write_label_sets, "sets.csv", {"multi_label": "|"}),
        ("ner", data.write_entities, "entities.conll", {"freeze": True, "head": "bilstm"}),
    ],
    ids=["regression", "sets of labels", "a BiLSTM on frozen features"],
)
def test_other_heads(toy, task, write, name, options, tmp_path):
    evaluate_and_predict(finetune(toy, task, write(tmp_path / name), **options), task)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("mlm", {"task": "embed"}),
        ("mlm", {"task": "embed", "pooling": "max"}),
        ("mlm", {"task": "score"}),
        ("clm", {"task": "score"}),
        ("clm", {"temperature": 0, "max_new_tokens": 3}),
        ("clm", {"top_k": 5, "top_p": 0.9, "max_new_tokens": 3}),
        *((model, {"prompt": "So {text} {label}", "label_words": "bad=ba,good=ko ko"}) for model in ("mlm", "clm")),
    ],
    ids=str,
)
def test_other_predictions(toy, model, options):
    answers = lmcli.predict(model=toy[model], text=[TEXT, "So ko"], device="cuda", **options)
    assert [bool(answer["prediction"]) for answer in answers] == [True, True]


@pytest.mark.parametrize(
    ("family", "backend", "options"),
    [
        ("t5", "triton", {}),
        ("t5", "triton", {"lora": 2}),
        ("t5", "torch", {}),
        ("mpnet", "triton", {"activation_checkpointing": True}),
        ("deberta-v2", "torch", {}),
    ],
    ids=str,
)
def test_position_biases_and_cross_attention(toy, biased, family, backend, options, own_kernels, tmp_path):
    task = "seq2seq" if family == "t5" else "classify"
    path = WRITERS[task](tmp_path / "data.jsonl")
    evaluate_and_predict(finetune(toy, task, path, model=biased[family], **options), task)
    assert ({"forward", "backward_queries", "backward_keys"} <= own_kernels) == (backend == "triton")


@pytest.mark.parametrize(("family", "backend"), [("mpnet", "triton"), ("mpnet", "torch"), ("deberta-v2", "torch")])
def test_a_compiled_step_with_a_position_bias_builds(toy, biased, family, backend):
    with compiling_only() as built:
        finetune(toy, "classify", toy["reviews"], model=biased[family], compile="on")
    assert built["forward"] and built["backward"], built


def test_distilling(toy):
    options = {"model": toy["ner"], "student": toy["nsp"], "steps": 2, "device": "cuda"}
    assert lmcli.distill(toy["entities"], **options)["teacher_metrics"]


def test_lambada(toy, tmp_path):
    (passages := tmp_path / "passages.jsonl").write_text(json.dumps({"text": TEXT}) + "\n")
    assert lmcli.evaluate(passages, model=toy["clm"], task="lambada", device="cuda")["metrics"]


@pytest.mark.parametrize(
    ("task", "backend", "options"),
    [("nsp", "triton", {"recipe": "paper"}), ("clm", "torch-flash", {"arch": "llama"}), ("ner", "triton", {})],
    ids=str,
)
def test_a_compiled_step_builds_for_sm_90(toy, task, backend, options):
    train = partial(pretrain, toy, task) if task in OBJECTIVES else partial(finetune, toy, task, toy["entities"])
    with compiling_only() as built:
        train(compile="on", **options)
    assert built["forward"] and built["backward"], built
