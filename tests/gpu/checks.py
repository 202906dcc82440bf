"""The kernels against float64, and every stage on the device against the CPU."""

import tempfile
from functools import partial

import torch

import lmcli
from lmcli.kernels.attention.backends import choose_attention
from lmcli.kernels.attention.check import TOLERANCES, self_check
from lmcli.kernels.loss import operator as vocabulary_loss
from tests.toy import SMALL, write_choices, write_label_sets, write_questions, write_scores

STAGE_TOLERANCE = 0.05


def leaves(value):
    if isinstance(value, dict | list):
        return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in leaves(part)]
    return [value]


def agreement(found, expected, tolerance=STAGE_TOLERANCE):
    """Floats must be close; labels, tokens and offsets must be equal."""
    error = 0
    for ours, theirs in zip(leaves(found), leaves(expected), strict=True):
        distance = abs(ours - theirs) / max(1, abs(theirs)) if isinstance(theirs, float) else float(ours != theirs)
        assert distance < tolerance, f"{found} against {expected}"
        error = max(error, distance)
    return f"differs by {error:.1e}"


def check_kernel(backend, device, dtype, head_size, dropout, bias):
    error = self_check(backend, device, dtype, head_size, dropout=dropout, bias=bias)
    assert error < TOLERANCES[dtype], f"relative error {error:.1e}"
    return f"relative error {error:.1e}"


def check_loss_kernel(device, dtype):
    from lmcli.kernels.loss.triton_kernel import differentiate_in_place

    error = vocabulary_loss.kernel_error(differentiate_in_place, device, dtype)
    assert error < TOLERANCES[dtype], f"relative error {error:.1e}"
    return f"relative error {error:.1e}"


def attention_checks(device, cases):
    for backend, precision, head_size, dropout, bias in cases:
        name = f"{backend} attention, {precision}, heads of {head_size}" + (f", {bias} bias" if bias else "")
        yield name, partial(check_kernel, backend, device, precision, head_size, dropout, bias)


def kernel_checks(bench):
    device, dtype = bench.device, bench.dtype
    cases = [("torch", dtype, 64, True, None)]
    if bench.is_ampere:
        cases += [("torch-flash", dtype, 64, True, None), ("triton", torch.float16, 64, False, None)]
        cases += [("triton", dtype, head_size, True, None) for head_size in (64, 32, 128)]
    yield from attention_checks(device, cases)
    for precision in dict.fromkeys([dtype, torch.float16] if bench.on_gpu else [torch.float16]):
        yield f"the loss's kernel, {precision}", partial(check_loss_kernel, device, precision)
    yield "--attention auto", lambda: choose_attention("auto", device, dtype, 64, dropout=True)


def stage_checks(bench):
    toy, place = bench.toy, bench.place

    def against_cpu(stage, **changes):
        return lambda: agreement(stage(**place | changes), stage(device="cpu"))

    def pretrain(objective, **options):
        settings = {"tokenizer": toy["tokenizer"], "steps": 12, "dropout": 0.0, **SMALL, "layers": 2}
        return lmcli.pretrain(objective, toy["corpus"], **settings | options)["metrics"]["loss"]

    def finetune(task, data, **options):
        return lmcli.finetune(task, data, model=toy["mlm"], steps=12, dropout=0.0, **options)["metrics"]["loss"]

    def evaluate(task, **options):
        return lmcli.evaluate(model=toy[task], **options)["metrics"]["loss"]

    def predict(model, task, text, **options):
        extra = {"nsp": {"text_pair": "So ko ko."}, "mlm": {"top": 1}}.get(task, {})
        return next(lmcli.predict(model=toy[model], task=task, text=text, **extra, **options))["prediction"]

    def prompted(model, **options):
        asked = {"prompt": "So ra mi. So {text} {label}", "label_words": "bad=ba,good=ko ko", "top": 2}
        lines = lmcli.predict(model=toy[model], text=["ba ba", "ko"], **asked, **options)
        return [
            sorted([each["label"], each["log_prob"]] for each in line["prediction"]["candidates"]) for line in lines
        ]

    def completions():
        greedy = partial(predict, "clm", "clm", "So ba", temperature=0, max_new_tokens=2)
        assert greedy(**place) == greedy(device="cpu")
        return "the same tokens"

    def with_dropout():
        losses = [
            pretrain("nsp", recipe="paper", dropout=0.1, steps=30, lr=1e-3, **where)
            for where in (place, {"device": "cpu"})
        ]
        return agreement(*losses)

    def resumed():
        with tempfile.TemporaryDirectory() as out:
            options = {"tokenizer": toy["tokenizer"], "steps": 12, "out": out, "resume": True, **SMALL, **place}
            assert lmcli.pretrain("clm", toy["corpus"], stop_after=1e-3, **options)["kind"] == "checkpoint"
            loss = lmcli.pretrain("clm", toy["corpus"], **options)["metrics"]["loss"]
        return agreement(loss, pretrain("clm", layers=1, **place), tolerance=1e-3)

    def gradients():
        findings = lmcli.doctor(**place)
        assert findings["ok"], findings
        return findings["relative_errors"]

    yield "a model's gradients against float64", gradients
    for objective in ("mlm", "clm", "nsp"):
        yield f"pretrain {objective}", against_cpu(partial(pretrain, objective))
    yield "pretrain from word vectors", against_cpu(partial(pretrain, "clm", width=128))
    yield "pretrain with activation checkpointing", against_cpu(partial(pretrain, "mlm"), activation_checkpointing=True)
    yield "pretrain with dropout", with_dropout
    yield "pretrain through PyTorch's attention", against_cpu(partial(pretrain, "mlm"), attention="torch")
    yield "pretrain in fp16", against_cpu(partial(pretrain, "clm"), precision="fp16")
    yield "stop and resume", resumed
    yield "finetune with LoRA", against_cpu(partial(finetune, "classify", toy["reviews"], lora=4))
    for name, task, data, options in [
        ("classify", "classify", toy["reviews"], {}),
        ("ner", "ner", toy["entities"], {}),
        ("a BiLSTM on frozen features", "ner", toy["entities"], {"freeze": True, "head": "bilstm"}),
        ("a regression", "classify", write_scores(bench.folder / "scores.jsonl"), {}),
        ("sets of labels", "classify", write_label_sets(bench.folder / "sets.csv"), {"multi_label": "|"}),
        ("qa", "qa", write_questions(bench.folder / "questions.jsonl"), {}),
        ("choice", "choice", write_choices(bench.folder / "choices.jsonl"), {}),
    ]:
        yield f"finetune {name}", against_cpu(partial(finetune, task, data, **options))
    for task in ("mlm", "clm", "nsp", "classify", "ner"):
        yield f"eval {task}", against_cpu(partial(evaluate, task))
    for model, task in [
        *((task, task) for task in ("classify", "ner", "mlm", "nsp")),
        ("clm", "score"),
        ("mlm", "embed"),
    ]:
        text = "So ba [MASK] ba" if task == "mlm" else "So ze ba ko ra mi"
        yield f"predict {task}", against_cpu(partial(predict, model, task, text))
    yield "predict clm", completions
    for model in ("clm", "mlm"):
        yield f"prompts through {model}", against_cpu(partial(prompted, model))
    if torch.cuda.device_count() > 1:
        yield "pretrain on two GPUs", against_cpu(partial(pretrain, "mlm"), gpus=2)
