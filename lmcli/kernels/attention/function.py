"""The one attention function."""

from torch import Tensor

from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.layout import Layout


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    *,
    scale: float | None = None,
    bias: PositionBias | None = None,
) -> Tensor:
    """softmax(scale q k^T + bias) v, each query row over the keys that `layout` gives it.

    q and the result are [queries, heads, head size]; k and v are [keys, key heads, head size].
    `scale` is 1 / sqrt(head size) unless given.
    Dropout needs `seed`, one int64 on the device: a CUDA graph would freeze a Python integer.
    """
    # The Triton kernels trust these shapes, and would read out of bounds.
    if q.shape[0] != layout.query_count or k.shape[0] != layout.key_count:
        raise ValueError(
            f"the layout is for {layout.query_count} queries and {layout.key_count} keys, "
            f"not {q.shape[0]} and {k.shape[0]}"
        )
    if k.shape != v.shape or q.shape[2] != k.shape[2] or q.shape[1] % k.shape[1]:
        raise ValueError(f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)} do not fit together")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and under 1, not {dropout}")
    if dropout and seed is None:
        raise ValueError("dropout needs a seed")
    if scale is None:
        scale = q.shape[2] ** -0.5
    elif scale <= 0:
        raise ValueError(f"the scale must be positive, not {scale}")
    if bias is not None:
        bias.check(q.shape[0], k.shape[0], q.shape[1])
    if layout.query_count == 0:
        # Empty, but tied to all inputs: every rank must give every weight a gradient.
        return (q + sum(part[:0].sum() for part in (k, v, *(bias.terms if bias else ())))).to(v.dtype)
    # Under autocast, rotary embeddings and norms can leave q and k wider than v.
    return layout.plan.attend(q.to(v.dtype), k.to(v.dtype), v, dropout, seed, scale, bias)
