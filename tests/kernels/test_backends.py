import math
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lmcli.errors import InputError
from lmcli.kernels.attention import backends, check
from lmcli.kernels.attention.backends import TOLERANCES, choose_attention, self_check
from lmcli.kernels.attention.bias import PositionBias
from lmcli.runtime.device import Hardware
from tests.benchmarks.gpu import attention as benchmark
from tests.gpu.bench import Bench
from tests.kernels.batches import CPU, FLASH, SDPA, TRITON, needs_gpu, needs_interpreter, needs_triton

CUDA = torch.device("cuda")


@pytest.fixture
def gpu(monkeypatch):
    """A pretend card, whose check results and timings a test sets."""
    card = SimpleNamespace(name="A100", capability=(8, 0), errors={}, checked=[])
    card.seconds = {"triton": 1e-3, "torch-flash": 2e-3, "torch": 3e-3}

    def outcome(value):
        if isinstance(value, Exception):
            raise value
        return value

    def pretend_check(backend, *_, **__):
        card.checked.append(backend)
        return outcome(card.errors.get(backend, 1e-3))

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card.name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card.capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(backends, "self_check", pretend_check)
    monkeypatch.setattr(backends, "time_attention", lambda backend, *_, **__: outcome(card.seconds[backend]))
    monkeypatch.setenv("CC", sys.executable)
    return card


def choose(requested="auto", dtype=torch.bfloat16, head_size=64, **options):
    return choose_attention(requested, CUDA, dtype, head_size, **options)


@pytest.mark.parametrize("device", ["cpu", "mps"])
@pytest.mark.parametrize("requested", ["auto", "torch"])
def test_without_a_gpu_it_is_sdpa(device, requested):
    assert choose_attention(requested, torch.device(device), torch.float32, 64).backend == "torch"


@needs_interpreter
def test_triton_on_a_cpu_is_the_interpreter():
    choice = choose_attention("triton", CPU, torch.float32, 64)
    assert choice.backend == "triton" and "interpreter" in choice.reason


@pytest.mark.parametrize(
    ("requested", "device", "size", "cause"),
    [("flash", "cpu", 64, "not 'flash'"), ("triton", "mps", 64, "NVIDIA"), ("triton", "cpu", 26, "not 26")],
)
def test_an_impossible_request_is_an_input_error(requested, device, size, cause):
    with pytest.raises(InputError, match=cause):
        choose_attention(requested, torch.device(device), torch.float32, size)


@needs_triton
@pytest.mark.parametrize("fastest", ["triton", "torch-flash", "torch"])
def test_auto_takes_the_fastest(gpu, fastest):
    gpu.seconds[fastest] = 1e-4
    choice = choose()
    assert choice.backend == fastest and f"{fastest} 0.20 ms" in choice.reason


@needs_triton
def test_a_forced_back_end_wins_over_a_faster_one(gpu):
    assert choose("torch").backend == "torch-flash" and "triton" not in gpu.checked
    gpu.seconds["triton"] = 1.0
    assert choose("triton").backend == "triton" and "triton" in gpu.checked


@needs_triton
@pytest.mark.parametrize(
    ("trouble", "backend", "reason"),
    [
        ("fp32", "torch", "not fp32"),
        ("old card", "torch", "Tesla T4 is too old (compute capability 7.5"),
        ("head size", "torch-flash", "not 96"),
        ("odd head size", "torch", "not 26"),
        ("no triton", "torch-flash", "Triton failed to import"),
        ("no compiler", "torch-flash", "needs a C compiler"),
        ("wrong", "torch-flash", "failed its check (relative error 0.5"),
        ("crash", "torch-flash", "failed to run (OSError: no libcuda"),
    ],
)
def test_a_fall_back_says_why_and_forcing_triton_is_refused(gpu, monkeypatch, tmp_path, trouble, backend, reason):
    options = {
        "fp32": {"dtype": torch.float32},
        "old card": {"dtype": torch.float16},
        "head size": {"head_size": 96},
        "odd head size": {"head_size": 26},
    }.get(trouble, {})
    gpu.errors["triton"] = {"wrong": 0.5, "crash": OSError("no libcuda")}.get(trouble, 0.0)
    if trouble == "old card":
        gpu.name, gpu.capability = "Tesla T4", (7, 5)
    if trouble == "no triton":
        monkeypatch.setitem(sys.modules, "triton", None)
    if trouble == "no compiler":
        monkeypatch.delenv("CC")
        monkeypatch.setenv("PATH", str(tmp_path))

    choice = choose(**options)
    assert choice.backend == backend and reason in choice.reason
    with pytest.raises(InputError) as refusal:
        choose("triton", **options)
    assert reason in str(refusal.value)


@needs_triton
def test_a_back_end_that_lacks_the_position_bias_says_so(gpu):
    gpu.seconds["torch-flash"] = 1e-4
    assert choose().backend == "torch-flash"
    choice = choose(bias="distance")
    assert choice.backend == "triton" and "not FlashAttention, since it lacks this model's distance" in choice.reason
    assert choose("torch", bias="distance").backend == "torch"
    choice = choose(bias="disentangled")
    assert choice.backend == "torch" and "not Triton, since its kernels lack this model's disentangled" in choice.reason
    for device in (CUDA, CPU):
        with pytest.raises(InputError, match=r"disentangled position bias\. Use --attention auto"):
            choose_attention("triton", device, torch.bfloat16, 64, bias="disentangled")


@needs_triton
def test_a_check_without_the_bias_does_not_vouch_for_it(gpu):
    choose("triton")
    gpu.errors["triton"] = 0.5
    with pytest.raises(InputError, match="failed its check"):
        choose("triton", bias="distance")


def test_the_timing_runs_with_a_bias():
    assert backends.time_attention("torch", [5, 9], CPU, torch.float32, heads=2, head_size=8, bias="distance") > 0


@needs_triton
def test_a_full_gpu_still_gets_an_answer_and_is_measured_again_later(gpu):
    seconds, gpu.seconds = gpu.seconds, dict.fromkeys(gpu.seconds, torch.OutOfMemoryError("out of memory"))
    choice = choose()
    assert choice.backend == "torch" and "out of memory" in choice.reason
    gpu.seconds = seconds
    assert choose().backend == "triton"


@needs_triton
def test_the_choice_is_cached_for_one_card_version_and_job(gpu, monkeypatch):
    first = choose()
    gpu.seconds["triton"] = 1.0
    assert choose() == first and gpu.checked == ["triton", "torch-flash"]
    for job in ({"dropout": True}, {"head_size": 128}, {"dtype": torch.float16}):
        assert choose(**job).backend == "torch-flash"
    for owner, name in ((gpu, "name"), (torch, "__version__"), (sys.modules["triton"], "__version__")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, "another")
            assert choose().backend == "torch-flash"


@pytest.mark.parametrize("damage", ["{", '{"backend": "gone", "reason": ""}', '{"backend": "torch"}'])
def test_a_damaged_cache_is_measured_again(gpu, tmp_path, damage):
    first = choose("torch")
    (stored,) = (tmp_path / "user-cache").iterdir()
    stored.write_text(damage)
    assert choose("torch") == first


def test_where_the_cache_goes(gpu, monkeypatch, tmp_path):
    monkeypatch.delenv("LMCLI_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    for xdg_home, folder in ((str(tmp_path / "xdg"), "xdg/lmcli"), ("", ".cache/lmcli")):
        monkeypatch.setenv("XDG_CACHE_HOME", xdg_home)
        choose("torch")
        assert len(list((tmp_path / folder).iterdir())) == 1


def test_a_cache_that_cannot_be_written_is_no_error(gpu, tmp_path):
    (tmp_path / "user-cache").write_text("a file in the folder's place")
    assert choose("torch").backend == "torch-flash"


@pytest.mark.parametrize("target", SDPA + FLASH + TRITON[1:])
def test_the_self_check_passes_and_leaves_the_generator_alone(target):
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert 0 < self_check(*target, dropout=True) < TOLERANCES[target[2]]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("fault", ["output", "gradient", "nan", "no dropout", "drops all"])
def test_the_self_check_catches_a_faulty_back_end(monkeypatch, fault):
    sound = check.attention

    def faulty(q, k, v, layout, dropout, seed, **options):
        if fault == "gradient":
            k = k.detach() + 0 * k
        out = sound(q, k, v, layout, 0.0 if fault == "no dropout" else dropout, seed, **options)
        return out * {"output": 1.01, "nan": math.nan, "drops all": float(not dropout)}.get(fault, 1)

    monkeypatch.setattr(check, "attention", faulty)
    assert self_check("torch", CPU, torch.float32, dropout=True) > TOLERANCES[torch.float32]


@pytest.mark.parametrize("fault", [None, "mirrored", "no gradient", "no scale"])
def test_the_self_check_catches_a_faulty_bias_or_scale(monkeypatch, fault):
    sound = check.attention

    def faulty(*arguments, scale=None, bias=None):
        if bias is not None:
            table = bias.by_distance
            bias = PositionBias(
                {"mirrored": table.flip(1), "no gradient": table.detach() + 0 * table}.get(fault, table)
            )
        return sound(*arguments, scale=None if fault == "no scale" else scale, bias=bias)

    monkeypatch.setattr(check, "attention", faulty)
    assert (self_check("torch", CPU, torch.float32, 16, bias="distance") > TOLERANCES[torch.float32]) == bool(fault)


@needs_gpu
def test_auto_on_a_real_gpu_meets_no_failure():
    choice = choose(dtype=torch.float16, dropout=True)
    assert "failed" not in choice.reason and "could not" not in choice.reason


@needs_interpreter
def test_the_benchmark_times_the_kernel_beside_packed_and_padded_peers(capsys, tmp_path):
    bench = Bench(Hardware(CPU, "fp32"), tmp_path, ends_at=0)
    assert benchmark.speed_ratio(bench, "two texts", np.array([5, 9]), ("torch", "flash")) > 0
    assert re.search(r"triton [\d.]+ ms, torch [\d.]+ ms, flash", capsys.readouterr().out)
