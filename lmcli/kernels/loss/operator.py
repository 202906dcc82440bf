"""Cross-entropy over a vocabulary, as one operator: the rows x vocabulary matrix never exists whole.

Gradients are taken in the forward pass, while each chunk of logits is at hand. A chunk is three products around one
kernel. The compiler does not see inside: it would unroll the chunks, and be free to keep them all alive at once.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lmcli import events
from lmcli.data.packing import NO_TARGET
from lmcli.kernels.attention.backends import summary
from lmcli.kernels.attention.check import TOLERANCES, relative_error
from lmcli.kernels.linear import is_plain_cpu
from lmcli.kernels.loss import cpu_tiles as cpu_loss
from lmcli.runtime.device import is_out_of_memory

# cuBLAS keeps its fastest kernels for sides that are multiples of this.
_ALIGNMENT = 64
_CHUNK_LOGITS = {"cpu": 1 << 22, "mps": 1 << 25, "cuda": 1 << 28}
_LEAST_CHUNK_ROWS = 256
# A chunk's share of the weight's gradient is a sum over its rows, which loss scaling cannot keep in range.
_MOST_FP16_ROWS = 2048

Differentiate = Callable[[Tensor, Tensor | None, Tensor, int], Tensor]


def differentiate_in_place(logits: Tensor, bias: Tensor | None, targets: Tensor, vocabulary: int) -> Tensor:
    """Overwrite logits [rows, padded vocabulary] with their gradient, and return each row's loss."""
    values = logits[:, :vocabulary].to(torch.promote_types(logits.dtype, torch.float32))
    log_probs = (values if bias is None else values + bias[:vocabulary]).log_softmax(dim=1)
    counted, columns = (targets >= 0).to(values.dtype)[:, None], targets.clamp(min=0)[:, None]
    losses = -log_probs.gather(1, columns) * counted
    logits[:, :vocabulary] = log_probs.exp_().mul_(counted).scatter_add_(1, columns, -counted)
    logits[:, vocabulary:] = 0
    return losses[:, 0]


def kernel_error(kernel: Differentiate, device: torch.device, dtype: torch.dtype) -> float:
    """The worst relative error of a kernel against `differentiate_in_place`, on rows of several blocks."""
    generator, vocabulary = torch.Generator().manual_seed(0), 16_390
    logits, bias = (3 * torch.randn(5, 16_448, generator=generator)).split(4)
    logits[:, vocabulary:] = 20  # so that padding which leaked into the softmax would show
    targets, errors = torch.tensor([0, NO_TARGET, 9000, vocabulary - 1]), []
    for offsets in (bias[0], None):
        found, wanted = logits.to(device, dtype, copy=True), logits.to(dtype).to(torch.float32, copy=True)
        losses = kernel(found, None if offsets is None else offsets.to(device), targets.to(device), vocabulary)
        wanted_losses = differentiate_in_place(wanted, offsets, targets, vocabulary)
        errors += [relative_error(losses, wanted_losses.double()), relative_error(found, wanted.double())]
    return max(errors)


@cache
def _sound_kernel(device: torch.device, dtype: torch.dtype) -> Differentiate:
    if device.type != "cuda":
        return differentiate_in_place
    try:
        from lmcli.kernels.loss import triton_kernel as triton_loss

        error = kernel_error(triton_loss.differentiate_in_place, device, dtype)
        if error <= TOLERANCES[dtype]:
            return triton_loss.differentiate_in_place
        cause = f"failed its check (relative error {error:.2g})"
    except Exception as failure:  # compilers and drivers raise all kinds; the warning reports it
        if is_out_of_memory(failure):
            raise
        cause = f"failed to run ({summary(failure)})"
    events.warn(f"The loss goes through PyTorch's slower operations, since its Triton kernel {cause}.")
    return differentiate_in_place


def _chunk_rows(device: torch.device, dtype: torch.dtype, width: int) -> int:
    rows = max(_LEAST_CHUNK_ROWS, _CHUNK_LOGITS[device.type] // width // _LEAST_CHUNK_ROWS * _LEAST_CHUNK_ROWS)
    return min(rows, _MOST_FP16_ROWS) if dtype == torch.float16 else rows


def loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    dtype: torch.dtype,
    in_tiles: bool = False,
    frozen: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The summed loss, and its gradients by `hidden`, `weight` and `bias`. That of a `frozen` weight is empty."""
    if in_tiles:
        return cpu_loss.loss_and_gradients(hidden, weight, bias, targets, frozen)
    loss, hidden_grad, weight_grad, bias_grad = (output.zero_() for output in _outputs(hidden, weight, frozen))
    vocabulary, padding = len(weight), -len(weight) % _ALIGNMENT
    size, kernel = _chunk_rows(hidden.device, dtype, vocabulary + padding), _sound_kernel(hidden.device, dtype)
    with torch.autocast(hidden.device.type, enabled=False):
        hidden, weight = hidden.to(dtype), functional.pad(weight.to(dtype), (0, 0, 0, padding))
        bias, targets = None if bias is None else functional.pad(bias, (0, padding)), targets.contiguous()
        buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden[rows])])
            loss += kernel(logits, bias, targets[rows], vocabulary).sum()
            hidden_grad[rows] = logits @ weight
            if not frozen:
                weight_grad += (logits.T @ hidden[rows])[:vocabulary]
            if bias is not None:
                bias_grad += logits.sum(dim=0, dtype=bias_grad.dtype)[:vocabulary]
    return loss, hidden_grad, weight_grad, bias_grad


def _outputs(hidden: Tensor, weight: Tensor, frozen: bool) -> tuple[Tensor, ...]:
    return (
        weight.new_empty(()),
        hidden.new_empty(hidden.shape),
        weight.new_empty(0 if frozen else weight.shape),
        weight.new_empty(len(weight)),
    )


def _fake(
    hidden: Tensor, weight: Tensor, bias: Any, targets: Any, dtype: Any, in_tiles: bool = False, frozen: bool = False
) -> tuple[Tensor, ...]:
    return _outputs(hidden, weight, frozen)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, _, bias, *_, frozen = inputs
    ctx.save_for_backward(output[1], None if frozen else output[2], None if bias is None else output[3])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, scale: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None, None, None


cross_entropy_op = torch.library.custom_op("lmcli::cross_entropy", loss_and_gradients, mutates_args=())
cross_entropy_op.register_fake(_fake)
cross_entropy_op.register_autograd(_gradients, setup_context=_save)


def summed_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """Of `hidden @ weight.T + bias`, with products in autocast's type. With a `dtype`, rows may have `NO_TARGET`."""
    kind = hidden.device.type
    in_tiles = dtype is None and is_plain_cpu(hidden)
    dtype = dtype or (torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype)
    return cross_entropy_op(hidden, weight, bias, targets, dtype, in_tiles, not weight.requires_grad)[0]
