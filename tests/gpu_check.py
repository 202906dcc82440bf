"""`make gpu-check`: the kernels and every stage on a GPU against the CPU, then timings.

It needs no network, no install and no pytest. `--device cpu --precision bf16` rehearses it without a GPU.
"""

import argparse
import contextlib
import importlib.util
import os
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import torch

import lmcli
from lmcli.kernels.backends import choose_attention
from lmcli.kernels.check import TOLERANCES, self_check
from lmcli.runtime.device import choose_hardware
from tests.benchmarks import attention as attention_benchmark
from tests.toy import SMALL, build_models

# A check that would start later than this is skipped, and says so: the whole must end within 8 minutes.
LAST_START_SECONDS = 400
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


def check_kernel(backend, device, dtype, head_size, dropout):
    error = self_check(backend, device, dtype, head_size, dropout=dropout)
    assert error < TOLERANCES[dtype], f"relative error {error:.1e}"
    return f"relative error {error:.1e}"


def kernel_checks(hardware):
    device, dtype = hardware.device, hardware.dtype
    cases = [("torch", dtype, 64, True)]
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        cases += [("torch-flash", dtype, 64, True), ("triton", torch.float16, 64, False)]
        cases += [("triton", dtype, head_size, True) for head_size in (64, 32, 128)]
    for backend, precision, head_size, dropout in cases:
        name = f"{backend} attention, {precision}, heads of {head_size}"
        yield name, partial(check_kernel, backend, device, precision, head_size, dropout)


def stage_checks(toy, place):
    def against_cpu(stage, **changes):
        return lambda: agreement(stage(**place | changes), stage(device="cpu"))

    def pretrain(objective, **options):
        settings = {"tokenizer": toy["tokenizer"], "steps": 12, "dropout": 0.0, **SMALL, "layers": 2}
        return lmcli.pretrain(objective, toy["corpus"], **settings | options)["metrics"]["loss"]

    def finetune(task, data, **options):
        return lmcli.finetune(task, toy[data], model=toy["mlm"], steps=12, dropout=0.0, **options)["metrics"]["loss"]

    def evaluate(task, **options):
        return lmcli.evaluate(model=toy[task], **options)["metrics"]["loss"]

    def predict(model, task, text, **options):
        extra = {"nsp": {"text_pair": "So ko ko."}, "mlm": {"top": 1}}.get(task, {})
        return next(lmcli.predict(model=toy[model], task=task, text=text, **extra, **options))["prediction"]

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
    yield "pretrain with dropout", with_dropout
    yield "pretrain through PyTorch's attention", against_cpu(partial(pretrain, "mlm"), attention="torch")
    yield "pretrain in fp16", against_cpu(partial(pretrain, "clm"), precision="fp16")
    yield "stop and resume", resumed
    for task, data in (("classify", "reviews"), ("ner", "entities")):
        yield f"finetune {task}", against_cpu(partial(finetune, task, data))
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
    if torch.cuda.device_count() > 1:
        yield "pretrain on two GPUs", against_cpu(partial(pretrain, "mlm"), gpus=2)


def timings(hardware):
    device = ["--device", hardware.device.type]
    yield "attention timings", partial(attention_benchmark.main, device)
    if importlib.util.find_spec("transformers") is None:
        print("transformers is not installed, so there is no training step to compare with.")
        return
    from tests.benchmarks import mlm_step

    shape = ["--size", "tiny", "--batch", "2"]
    if hardware.device.type == "cuda":
        is_large = torch.cuda.get_device_properties(hardware.device).total_memory > 40e9
        shape = ["--size", "base", "--batch", "64" if is_large else "8", "--length", "512"]
    yield "MLM step timings", partial(mlm_step.main, device + shape)


def run_all(checks, started):
    """The names of the checks that did not pass."""
    failed = []
    for name, check in checks:
        if time.monotonic() - started > LAST_START_SECONDS:
            print(f"SKIP  {name}: out of time")
            failed.append(name)
            continue
        try:
            print(f"ok    {name}: {check() or 'above'} [{time.monotonic() - started:.0f} s]", flush=True)
        except Exception:
            print(f"FAIL  {name}\n{traceback.format_exc(limit=-4)}", flush=True)
            failed.append(name)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="auto")
    place, started = vars(parser.parse_args()), time.monotonic()
    try:
        hardware = choose_hardware(**place)
    except lmcli.InputError as error:
        sys.exit(f"gpu-check needs a GPU: {error}")
    print(f"{hardware}, {hardware.precision}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ |= {"LMCLI_DIR": f"{scratch}/runs", "LMCLI_CACHE": f"{scratch}/cache"}
        failed = run_all(kernel_checks(hardware), started)
        print(choose_attention("auto", hardware.device, hardware.dtype, 64, dropout=True))
        toy = build_models(Path(scratch))
        if hardware.device.type == "cuda" and hardware.precision == "bf16" and not failed:
            place["attention"] = "triton"
        failed += run_all(stage_checks(toy, place), started)
        failed += run_all(timings(hardware), started)
    sys.exit(f"Not passed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
