"""Allocates the Triton kernels' outputs and launches them."""

from typing import Any

import torch
from torch import Tensor

from lmcli.kernels.attention.triton import kernels
from lmcli.kernels.attention.triton.tiles import TILES, Tile


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    key_ranges: Tensor,
    query_ranges: Tensor,
    own_keys: Tensor | None,
    segments: Tensor,
    longest_segment: int,
    dropout: float,
    seed: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each row's softmax sum. `query_ranges` only rides along for `backward`."""
    q, k, v = _aligned(q), _aligned(k), _aligned(v)
    query_count, heads, size = q.shape
    out = q.new_empty(q.shape)
    log_sums = q.new_empty((heads, query_count), dtype=torch.float32)
    tile = TILES[size, dropout > 0, table is not None].forward
    launch(
        kernels.forward, (-(-longest_segment // tile.queries), heads, len(segments) - 1), tile,
        q, k, v, out, log_sums, key_ranges, segments, q.stride(0), k.stride(0), v.stride(0), query_count,
        **_settings(q, k, table, own_keys, dropout, seed, scale),
    )  # fmt: skip
    return out, log_sums


def backward(
    out_grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    key_ranges: Tensor,
    query_ranges: Tensor,
    own_keys: Tensor | None,
    dropout: float,
    seed: Tensor | None,
    scale: float,
    table_learns: bool,
) -> list[Tensor]:
    """The gradients of q, k and v, and of the table if it learns."""
    q, k, v, out_grad = _aligned(q), _aligned(k), _aligned(v), _aligned(out_grad)
    out, log_sums = out.contiguous(), log_sums.contiguous()
    (query_count, heads, size), (key_count, key_heads, _) = q.shape, k.shape
    q_grad, k_grad, v_grad = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    baselines = torch.empty_like(log_sums)
    table_grads = None
    if table is not None and table_learns:
        table_grads = log_sums.new_zeros((heads, query_count, table.shape[1]))
    strides = q.stride(0), k.stride(0), v.stride(0), out_grad.stride(0)
    settings = _settings(q, k, table, own_keys, dropout, seed, scale)
    _, by_queries, by_keys = TILES[size, dropout > 0, table is not None]
    launch(
        kernels.backward_queries, (-(-query_count // by_queries.queries), heads), by_queries,
        q, k, v, out, log_sums, out_grad, q_grad, baselines, table_grads, key_ranges, *strides, query_count,
        **settings,
    )  # fmt: skip
    launch(
        kernels.backward_keys, (-(-key_count // by_keys.keys), key_heads), by_keys,
        q, k, v, log_sums, baselines, out_grad, k_grad, v_grad, query_ranges, *strides,
        query_count, key_count, **settings,
    )  # fmt: skip
    return [q_grad, k_grad, v_grad] + ([] if table_grads is None else [table_grads.sum(1)])


def launch(kernel: Any, grid: tuple[int, ...], tile: Tile, q: Tensor, *args: Any, **settings: Any) -> None:
    settings.update(QUERIES=tile.queries, KEYS=tile.keys, num_warps=tile.warps, num_stages=tile.stages)
    settings.update(enable_fp_fusion=True)  # Triton 3.10 turns it off by default
    if q.is_cuda:
        with torch.cuda.device(q.device):  # Triton launches on the current device, not the tensors'
            kernel[grid](q, *args, **settings)
    else:
        from lmcli.kernels.triton_interpreter import interpret

        interpret(kernel, grid, q, *args, **settings)


def _settings(
    q: Tensor,
    k: Tensor,
    table: Tensor | None,
    own_keys: Tensor | None,
    dropout: float,
    seed: Tensor | None,
    scale: float,
) -> dict[str, Any]:
    _, heads, size = q.shape
    return {
        "heads": heads,
        "group": heads // k.shape[1],
        "scale": scale,
        "seed": seed if dropout else None,
        "threshold": int(dropout * 2**32) - 2**31,  # a signed 32-bit draw under this is dropped
        "keep_scale": 1 / (1 - dropout),
        "table": None if table is None else table.contiguous(),
        "own_keys": own_keys,
        "reach": 0 if table is None else table.shape[1] // 2,
        "SIZE": size,
        "DROPOUT": dropout > 0,
    }


def _aligned(rows: Tensor) -> Tensor:
    """Rows whose heads lie together, fit for 16-byte loads. Views of a fused product already are."""
    row_stride, head_stride, stride = rows.stride()
    together = stride == 1 and head_stride == rows.shape[2]
    # The bound keeps offsets within a tile to 32 bits.
    if together and row_stride % 16 == 0 and row_stride < 2**23 and rows.data_ptr() % 16 == 0:
        return rows
    return rows.new_empty(rows.shape).copy_(rows)
