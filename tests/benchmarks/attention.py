"""Milliseconds for attention's forward and backward pass: python -m tests.benchmarks.attention

Beside lmcli's back ends, `padded` is one plain SDPA call on a padded batch, and `cudnn` is the same
call held to cuDNN. Neither is charged for padding the batch.
"""

import argparse
import contextlib
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from lmcli.kernels.timing import median_seconds, sentence_lengths, time_attention
from lmcli.runtime.device import choose_hardware


def batches(tokens):
    """Name, lengths, causal, dropout."""
    for length in (512, 1024):
        lengths = np.full(max(1, tokens // length), length)
        yield f"{len(lengths)} x {length}", lengths, False, 0.0
        yield f"{len(lengths)} x {length}, causal", lengths, True, 0.0
    lengths = np.full(max(1, tokens // 128), 128)
    yield f"{len(lengths)} x 128, dropout", lengths, False, 0.1
    for count in (32, 256):
        yield f"{count} sentences, dropout", sentence_lengths(count), False, 0.1


def time_padded(lengths, device, dtype, *, heads, head_size, causal, dropout):
    longest = int(lengths.max())
    fused = torch.randn(len(lengths), longest, 3, heads, head_size, device=device, dtype=dtype)
    q, k, v = (part.transpose(1, 2).requires_grad_() for part in fused.unbind(2))
    out_grad, mask = torch.randn_like(q), None
    if lengths.min() < longest:
        mask = torch.from_numpy(np.arange(longest) < lengths[:, None]).to(device)[:, None, None]

    def run():
        out = scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=causal)
        torch.autograd.grad(out, (q, k, v), out_grad)

    return median_seconds(run, device)


def time_column(column, *batch, **options):
    if column not in ("padded", "cudnn"):
        return time_attention(column, *batch, **options)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if column == "cudnn" else contextlib.nullcontext():
        return time_padded(*batch, **options)


def main(arguments: Sequence[str] | None = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, help="in each long batch: 16,384 on a GPU, otherwise 4,096")
    parser.add_argument("--heads", type=int, help="12 on a GPU, otherwise 4")
    parser.add_argument("--head-size", type=int, default=64)
    options = parser.parse_args(arguments)
    hardware = choose_hardware(options.device)
    on_gpu = hardware.device.type == "cuda"
    shape = {"heads": options.heads or (12 if on_gpu else 4), "head_size": options.head_size}
    columns = ["torch", "padded"]
    if on_gpu and torch.cuda.get_device_capability(hardware.device) >= (8, 0):
        columns = ["triton", "torch-flash", *columns, "cudnn"]

    print(f"{hardware}, {hardware.precision}, {shape['heads']} heads of {options.head_size}, in ms")
    print(f"{'batch':26}" + "".join(f"{column:>13}" for column in columns))
    failures = {}
    for name, lengths, causal, dropout in batches(options.tokens or (16_384 if on_gpu else 4_096)):
        cells = []
        for column in columns:
            try:
                batch = lengths, hardware.device, hardware.dtype
                cells.append(f"{time_column(column, *batch, causal=causal, dropout=dropout, **shape) * 1000:.3f}")
            except Exception as error:  # one column that cannot run should not hide the others
                failures[column] = f"{type(error).__name__}: {error}"
                cells.append("failed")
        print(f"{name:26}" + "".join(f"{cell:>13}" for cell in cells), flush=True)
    for column, failure in failures.items():
        print(f"{column} failed: {failure}")
    if failures.keys() - {"cudnn"}:  # cuDNN is only a peer, and does not take every case
        raise RuntimeError(f"back ends failed: {', '.join(failures)}")


if __name__ == "__main__":
    main(None)
