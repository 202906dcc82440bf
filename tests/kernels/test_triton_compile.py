"""The shipped kernels, compiled for real cards without one."""

import re

import pytest
import torch

from lmcli.kernels.attention.triton.tiles import TILES

triton = pytest.importorskip("triton")

from tests.kernels.ahead_of_time import SHARED_BYTES, compile_launch, launches, spilled_bytes  # noqa: E402


def configurations():
    """fp16 differs from bf16 only in its instructions' type, so a quick run compiles it, and the bias, for one size."""
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float16, "fp16")):
        for size, dropout, bias in TILES:
            for capability in SHARED_BYTES:
                usual = (size, dropout, capability) == (64, True, 86)
                quick = usual and name == "bf16" if bias else usual or name == "bf16"
                yield pytest.param(
                    *(dtype, size, dropout, bias, capability),
                    marks=() if quick else pytest.mark.slow,
                    id=f"{name}-{size}-{'dropout' if dropout else 'plain'}{'-bias' * bias}-sm_{capability}",
                )


@pytest.mark.parametrize(("dtype", "size", "dropout", "bias", "capability"), list(configurations()))
def test_kernels_use_tensor_cores_and_fit_the_card(dtype, size, dropout, bias, capability):
    found = launches(size, 0.1 * dropout, dtype, bias=bias)
    assert list(found) == ["forward", "backward_queries", "backward_keys"]
    if bias:
        found["with a frozen table"] = launches(size, 0.1 * dropout, dtype, bias=True, learns=False)["backward_queries"]
    operand = "bf16" if dtype == torch.bfloat16 else "f16"
    instruction = r"wgmma\.mma_async" if capability == 90 else r"\smma\.sync"
    for name, launch in found.items():
        compiled = compile_launch(*launch, capability)
        ptx = compiled.asm["ptx"]
        assert re.search(rf"{instruction}\S*\.f32\.{operand}\.{operand}", ptx), name
        assert re.search(r"cp\.async\.cg\.shared\.global", ptx), f"{name} has no pipelined 16-byte loads"
        assert not re.search(r"\s(atom|red)\.", ptx), f"{name} has atomics"
        assert compiled.metadata.shared <= SHARED_BYTES[capability], name
        assert spilled_bytes(compiled) == 0, name


def test_batch_shapes_and_rates_share_one_binary():
    def binaries(dropout, **shape):
        return [compile_launch(*launch, 80).hash for launch in launches(64, dropout, torch.bfloat16, **shape).values()]

    usual = binaries(0.1)
    assert binaries(0.5, lengths=(1,), heads=1, key_heads=1) == usual
    assert binaries(0.25, lengths=(64, 64), heads=16, key_heads=16) == usual
    assert binaries(0.1, bias=True, reach=1) == binaries(0.1, bias=True, reach=128) != usual
