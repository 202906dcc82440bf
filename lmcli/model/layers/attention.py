"""A block's attention: to its own stack's tokens, and to those of an encoder."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.function import attention
from lmcli.kernels.attention.layout import Layout
from lmcli.kernels.dropout import draw_seed, dropout
from lmcli.model.config import ModelConfig
from lmcli.model.inputs import Inputs
from lmcli.model.layers import Linear, make_norm
from lmcli.model.layers.positions import Distances, Rotary, rotate


@dataclass(frozen=True)
class Context:
    """What one layer reads besides the hidden states."""

    inputs: Inputs
    layer: int
    rows: Tensor | None  # the tokens whose outputs this layer gives; None for all
    rotary: Rotary | None
    bias: PositionBias | Distances | None
    encoded: Tensor | None  # the encoder's states
    compiled_block: Callable[..., Tensor] | None = None  # kept here, since checkpointing runs the layer again later


class Attention(nn.Module):
    out: Linear

    def __init__(self, config: ModelConfig):
        super().__init__()
        self.config = config
        self.query_width = config.attention_heads * config.head_size
        self.key_width = config.key_value_heads * config.head_size

    def by_head(self, *parts: Tensor) -> tuple[Tensor, ...]:
        """Each as [tokens, heads, head_size]."""
        return tuple(part.unflatten(-1, (-1, self.config.head_size)) for part in parts)

    def mix(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, bias: PositionBias | None = None) -> Tensor:
        rate = self.config.attention_dropout * self.training
        seed = draw_seed(q.device) if rate else None
        return self.out(attention(q, k, v, layout, rate, seed, scale=self.config.attention_scale, bias=bias).flatten(1))


class SelfAttention(Attention):
    def __init__(self, config: ModelConfig):
        super().__init__(config)
        self.qkv = Linear(config.width, self.query_width + 2 * self.key_width, bias=config.attention_bias)
        self.out = Linear(self.query_width, config.width, bias=config.attention_bias and not config.qkv_bias_only)
        if config.qk_norm:
            self.query_norm, self.key_norm = make_norm(config, config.head_size), make_norm(config, config.head_size)

    def project(self, x: Tensor, rows: Tensor | None) -> tuple[Tensor, ...]:
        """Queries for `rows`, keys and values for every token."""
        if rows is None:
            return self.by_head(*self.qkv(x).split([self.query_width, self.key_width, self.key_width], dim=-1))
        q = self.qkv(x.index_select(0, rows), slice(self.query_width))
        return self.by_head(q, *self.qkv(x, slice(self.query_width, None)).chunk(2, dim=-1))

    def disentangled(self, q: Tensor, k: Tensor, distances: Distances, layout: Layout) -> PositionBias:
        """Each token's query meets the key of each distance, and its key meets that distance's query."""
        vectors = dropout(distances.vectors, self.config.dropout * self.training)
        projected = self.qkv(vectors, slice(2 * self.query_width)) * self.config.attention_scale
        queries, keys = self.by_head(*projected.chunk(2, dim=-1))
        # That back end serves int8, where a last bit that follows from the batch's size could flip a later rounding.
        dtype = torch.float64 if layout.backend == "torch-unpadded" else keys.dtype
        by_query, by_key = (
            torch.einsum("thd,bhd->thb", own.to(dtype), other.to(dtype)).to(keys.dtype)
            for own, other in ((q, keys), (k, queries))
        )
        return PositionBias(by_query=by_query, by_key=by_key, columns=distances.columns)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        inputs, rows, bias, layout = context.inputs, context.rows, context.bias, context.inputs.layouts[context.layer]
        q, k, v = self.project(x, rows)
        if self.config.qk_norm:  # in their weights' type, as the blocks' own norms are
            q, k = self.query_norm(q.to(x.dtype)), self.key_norm(k.to(x.dtype))
        if context.rotary is not None:
            cos, sin = context.rotary
            q = rotate(q, cos, sin) if rows is None else rotate(q, cos[rows], sin[rows])
            k = rotate(k, cos, sin)
        if inputs.cache is not None and inputs.cache_places is not None:
            k = inputs.cache[context.layer, 0].index_copy_(0, inputs.cache_places, k.to(v.dtype))
            v = inputs.cache[context.layer, 1].index_copy_(0, inputs.cache_places, v)
        if isinstance(bias, Distances):
            bias = self.disentangled(q, k, bias, layout)
        return self.mix(q, k, v, layout, bias)


class CrossAttention(Attention):
    def __init__(self, config: ModelConfig):
        super().__init__(config)
        self.query = Linear(config.width, self.query_width, bias=config.attention_bias)
        self.key_value = Linear(config.width, 2 * self.key_width, bias=config.attention_bias)
        self.out = Linear(self.query_width, config.width, bias=config.attention_bias)

    def keys_and_values(self, encoded: Tensor) -> tuple[Tensor, ...]:
        return self.by_head(*self.key_value(encoded).chunk(2, dim=-1))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        inputs, layer = context.inputs, context.layer
        if inputs.source_cache is not None:
            k, v = inputs.source_cache[layer]
        else:
            assert context.encoded is not None
            k, v = self.keys_and_values(context.encoded)
        return self.mix(self.by_head(self.query(x))[0], k, v, inputs.cross_layouts[layer])
