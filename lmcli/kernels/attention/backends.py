"""Chooses the attention back end, and says why."""

import contextlib
import hashlib
import importlib
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from lmcli import __version__, events
from lmcli.errors import InputError, LmcliError
from lmcli.kernels.attention.bias import BIASES
from lmcli.kernels.attention.check import TOLERANCES, layout_error, self_check
from lmcli.kernels.attention.layout import packed_layout
from lmcli.kernels.attention.timing import sentence_lengths, time_attention
from lmcli.kernels.attention.triton.tiles import HEAD_SIZES, TILES
from lmcli.store.atomic import read_json, write_json
from lmcli.store.workspace import user_cache

_HALF_PRECISIONS = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class AttentionChoice:
    backend: str  # "triton", "torch-flash" or "torch"
    reason: str


@dataclass(frozen=True)
class _Trial:
    device: torch.device
    dtype: torch.dtype
    head_size: int
    dropout: bool
    bias: str | None

    def lacks_bias(self, backend: str) -> bool:
        return self.bias is not None and self.bias not in BIASES[backend]


def choose_attention(
    requested: str,
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    *,
    dropout: bool = False,
    bias: str | None = None,
) -> AttentionChoice:
    """`requested` is the value of --attention, and `bias` the model's kind of position bias.

    A GPU is checked and timed once; the result is cached.
    """
    if requested not in ("auto", "triton", "torch"):
        raise InputError(f"--attention is auto, triton or torch, not '{requested}'.")
    trial = _Trial(device, dtype, head_size, dropout, bias)
    if requested == "triton":
        return _forced_triton(trial)
    if device.type != "cuda":
        return AttentionChoice("torch", f"PyTorch's SDPA, the fused kernel for {device.type.upper()}")

    backends, no_flash = ["torch"], ""
    if trial.lacks_bias("torch-flash"):
        no_flash = f"not FlashAttention, since it lacks this model's {bias} position bias"
    elif _flash_applies(trial):
        backends = ["torch-flash", "torch"]
    if requested == "torch":
        preface = "PyTorch was asked for"
    elif obstacle := _triton_obstacle(trial):
        preface = f"not Triton, since {obstacle}"
    else:
        preface, backends = "", ["triton", *backends]
    choice = _fastest_sound(backends, trial)
    return AttentionChoice(choice.backend, "; ".join(filter(None, [preface, no_flash, choice.reason])))


def _forced_triton(trial: _Trial) -> AttentionChoice:
    obstacle = _triton_obstacle(trial)
    on_cpu = trial.device.type == "cpu"
    choice = AttentionChoice("triton", "asked for; on a CPU it runs in a slow interpreter" if on_cpu else "asked for")
    if not obstacle and (on_cpu or not _recall(["triton"], trial)):
        if failure := _failed_check("triton", trial):
            obstacle = f"it {failure}"
        elif not on_cpu:
            _remember(["triton"], trial, choice)
    if obstacle:
        raise InputError(f"--attention triton cannot work here, since {obstacle}. Use --attention auto.")
    return choice


def _triton_obstacle(trial: _Trial) -> str | None:
    on_gpu = trial.device.type == "cuda"
    if trial.lacks_bias("triton"):
        return f"its kernels lack this model's {trial.bias} position bias"
    if trial.device.type not in ("cpu", "cuda") or (on_gpu and torch.version.hip):
        return "its kernels are written for NVIDIA GPUs"
    if on_gpu and (capability := torch.cuda.get_device_capability(trial.device)) < (8, 0):
        name = torch.cuda.get_device_name(trial.device)
        return f"the {name} is too old (compute capability {capability[0]}.{capability[1]}; 8.0 is needed)"
    if on_gpu and trial.dtype not in _HALF_PRECISIONS:
        return "its kernels take bf16 or fp16, not fp32"
    if trial.head_size not in HEAD_SIZES:
        return f"its kernels take head sizes {', '.join(map(str, HEAD_SIZES))}, not {trial.head_size}"
    try:
        importlib.import_module("triton")
        importlib.import_module("lmcli.kernels.attention.triton.operator")
    except Exception as error:  # a broken install raises more than ImportError
        return f"Triton failed to import ({summary(error)})"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if on_gpu and not any(map(shutil.which, compilers)):
        return "Triton needs a C compiler for its launcher (install gcc, or set CC)"
    return None


def _flash_applies(trial: _Trial) -> bool:
    fits = trial.dtype in _HALF_PRECISIONS and trial.head_size % 8 == 0 and trial.head_size <= 128
    new_enough = torch.cuda.get_device_capability(trial.device) >= (8, 0)
    return fits and new_enough and torch.backends.cuda.is_flash_attention_available()


def _fastest_sound(backends: list[str], trial: _Trial) -> AttentionChoice:
    if backends == ["torch"]:
        return AttentionChoice("torch", "PyTorch's SDPA on padded groups")
    if known := _recall(backends, trial):
        return known

    events.note("Checking and timing the attention back ends on this GPU.")
    failures, seconds = [], {}
    for backend in backends:
        # SDPA is the last resort, so a check of it would decide nothing.
        failure = None if backend == "torch" else _failed_check(backend, trial)
        if not failure:
            try:
                seconds[backend] = _seconds(backend, trial)
            except RuntimeError as error:
                failure = f"could not be timed ({summary(error)})"
        if failure:
            failures.append(f"{backend} {failure}")

    ranking = sorted(seconds, key=seconds.__getitem__)
    timings = ", ".join(f"{backend} {seconds[backend] * 1000:.2f} ms" for backend in ranking)
    verdict = f"the fastest here ({timings})" if ranking else "PyTorch's SDPA is the last resort"
    choice = AttentionChoice(ranking[0] if ranking else "torch", "; ".join([*failures, verdict]))
    if not failures:  # their cause, such as a full GPU or a missing header, may be gone next time
        _remember(backends, trial, choice)
    return choice


def _failed_check(backend: str, trial: _Trial) -> str | None:
    try:
        if trial.device.type == "cpu":  # only that the interpreter runs: the whole check takes seconds there
            layout = packed_layout(
                np.array([0, 3, 8]), causal=True, bias=trial.bias, device=trial.device, backend=backend
            )
            error = layout_error(layout, trial.device, trial.dtype, trial.head_size, heads=1, bias=trial.bias)
        else:
            error = self_check(
                backend, trial.device, trial.dtype, trial.head_size, dropout=trial.dropout, bias=trial.bias
            )
    except Exception as failure:  # compilers and drivers raise all kinds; the reason reports it
        return f"failed to run ({summary(failure)})"
    if error > TOLERANCES[trial.dtype]:
        return f"failed its check (relative error {error:.2g}, over {TOLERANCES[trial.dtype]:g})"
    return None


def _seconds(backend: str, trial: _Trial) -> float:
    """A batch like pretraining's, and one like fine-tuning's."""
    batches = np.array([512] * 12 + [384, 300, 200, 128] * 2), sentence_lengths(128)
    return sum(
        time_attention(
            backend,
            lengths,
            trial.device,
            trial.dtype,
            heads=max(1, 768 // trial.head_size),
            head_size=trial.head_size,
            dropout=0.1 if trial.dropout else 0.0,
            bias=trial.bias,
        )
        for lengths in batches
    )


def summary(error: BaseException) -> str:
    """One line of a compiler's or driver's error."""
    error = getattr(error, "inner_exception", error)  # torch.compile wraps its back end's
    lines = str(error).strip().splitlines() or [""]
    # Triton's errors quote the kernel's source first, and give the cause last.
    line = lines[-1] if type(error).__module__.startswith("triton") else lines[0]
    return f"{type(error).__name__}: {line[:200]}"


def _cache_file(backends: list[str], trial: _Trial) -> Path:
    triton_version = importlib.import_module("triton").__version__ if "triton" in backends else None
    versions = __version__, torch.__version__, torch.version.cuda, triton_version
    key = (
        torch.cuda.get_device_name(trial.device),
        versions,
        backends,
        trial.dtype,
        trial.head_size,
        trial.dropout,
        trial.bias,
        TILES,
    )
    name = f"attention-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"
    return user_cache() / name


def _recall(backends: list[str], trial: _Trial) -> AttentionChoice | None:
    try:
        stored = read_json(_cache_file(backends, trial))
    except InputError:
        return None
    if stored.get("backend") not in backends or not isinstance(stored.get("reason"), str):
        return None
    return AttentionChoice(stored["backend"], stored["reason"])


def _remember(backends: list[str], trial: _Trial, choice: AttentionChoice) -> None:
    path = _cache_file(backends, trial)
    with contextlib.suppress(OSError, LmcliError):  # a read-only home only costs measuring again
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, asdict(choice))
