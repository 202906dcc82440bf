"""The one transformer. Activations are [tokens, width]; only attention knows where sequences end."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.function import attention
from lmcli.kernels.attention.layout import Layout
from lmcli.kernels.dropout import draw_seed, dropout
from lmcli.model.config import ModelConfig
from lmcli.model.inputs import Inputs
from lmcli.model.layers import ACTIVATIONS, DistanceBias, Embedding, Linear, make_norm, rotary_factors, rotate

Rotary = tuple[Tensor, Tensor] | None


class Embeddings(nn.Module):
    def __init__(self, config: ModelConfig, has_tokens: bool):
        super().__init__()
        self.config = config
        if has_tokens:
            self.tokens = Embedding(config.vocab_size, config.width)
        table_size = config.max_length + config.position_offset
        self.positions = Embedding(table_size, config.width) if config.has_position_table else None
        self.segments = Embedding(config.segment_count, config.width) if config.segment_count else None
        self.norm = make_norm(config) if config.embedding_norm else nn.Identity()

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        """`x` is the tokens' own vectors, since two stacks share one table."""
        if self.config.scaled_embeddings:
            x = x * self.config.width**0.5
        if self.segments is not None:
            x = x + self.segments(inputs.segments)
        if self.positions is not None:
            x = x + self.positions(inputs.positions + self.config.position_offset)
        return dropout(self.norm(x), self.config.dropout * self.training)


class Attention(nn.Module):
    out: Linear

    def __init__(self, config: ModelConfig, layer: int):
        super().__init__()
        self.config = config
        self.layer = layer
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
    def __init__(self, config: ModelConfig, layer: int):
        super().__init__(config, layer)
        self.qkv = Linear(config.width, self.query_width + 2 * self.key_width, bias=config.attention_bias)
        self.out = Linear(self.query_width, config.width, bias=config.attention_bias)

    def project(self, x: Tensor, rows: Tensor | None) -> tuple[Tensor, ...]:
        """Queries for `rows`, keys and values for every token."""
        if rows is None:
            return self.by_head(*self.qkv(x).split([self.query_width, self.key_width, self.key_width], dim=-1))
        q = self.qkv(x.index_select(0, rows), slice(self.query_width))
        return self.by_head(q, *self.qkv(x, slice(self.query_width, None)).chunk(2, dim=-1))

    def forward(
        self, x: Tensor, inputs: Inputs, rows: Tensor | None, rotary: Rotary, bias: PositionBias | None
    ) -> Tensor:
        q, k, v = self.project(x, rows)
        if rotary is not None:
            cos, sin = rotary
            q = rotate(q, cos, sin) if rows is None else rotate(q, cos[rows], sin[rows])
            k = rotate(k, cos, sin)
        if inputs.cache is not None and inputs.cache_places is not None:
            k = inputs.cache[self.layer, 0].index_copy_(0, inputs.cache_places, k)
            v = inputs.cache[self.layer, 1].index_copy_(0, inputs.cache_places, v)
        return self.mix(q, k, v, inputs.layouts[self.layer], bias)


class CrossAttention(Attention):
    def __init__(self, config: ModelConfig, layer: int):
        super().__init__(config, layer)
        self.query = Linear(config.width, self.query_width, bias=config.attention_bias)
        self.key_value = Linear(config.width, 2 * self.key_width, bias=config.attention_bias)
        self.out = Linear(self.query_width, config.width, bias=config.attention_bias)

    def keys_and_values(self, encoded: Tensor) -> tuple[Tensor, ...]:
        return self.by_head(*self.key_value(encoded).chunk(2, dim=-1))

    def forward(self, x: Tensor, inputs: Inputs, encoded: Tensor) -> Tensor:
        k, v = self.keys_and_values(encoded) if inputs.source_cache is None else inputs.source_cache[self.layer]
        return self.mix(self.by_head(self.query(x))[0], k, v, inputs.cross_layouts[self.layer])


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.config = config
        self.activation = ACTIVATIONS[config.activation]
        # When gated, the first half of `up` goes through the activation and the second multiplies it.
        self.up = Linear(config.width, config.mlp_width * (2 if config.gated else 1), bias=config.mlp_bias)
        self.out = Linear(config.mlp_width, config.width, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.config.gated:
            gate, value = self.up(x).chunk(2, dim=-1)
            x = self.activation(gate) * value
        else:
            x = self.activation(self.up(x))
        return self.out(dropout(x, self.config.mlp_dropout * self.training))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int):
        super().__init__()
        self.config = config
        already_normed = layer == 0 and config.pre_norm and config.embedding_norm
        self.attention_norm = nn.Identity() if already_normed else make_norm(config)
        self.attention = SelfAttention(config, layer)
        if config.encoder_layers:
            self.cross_attention_norm = make_norm(config)
            self.cross_attention = CrossAttention(config, layer)
        self.mlp_norm = make_norm(config)
        self.mlp = Mlp(config)

    def _add(self, residual: Tensor, norm: nn.Module, branch: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        rate = self.config.dropout * self.training
        if self.config.pre_norm:
            return residual + dropout(branch(norm(x), *rest), rate)
        return norm(residual + dropout(branch(x, *rest), rate))

    def forward(
        self,
        x: Tensor,
        inputs: Inputs,
        rows: Tensor | None,
        rotary: Rotary,
        bias: PositionBias | None,
        encoded: Tensor | None,
    ) -> Tensor:
        residual = x if rows is None else x.index_select(0, rows)
        x = self._add(residual, self.attention_norm, self.attention, x, inputs, rows, rotary, bias)
        if self.config.encoder_layers:
            x = self._add(x, self.cross_attention_norm, self.cross_attention, x, inputs, encoded)
        return self._add(x, self.mlp_norm, self.mlp, x)


class Stack(nn.Module):
    def __init__(self, config: ModelConfig, has_tokens: bool):
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config, has_tokens)
        self.position_bias = DistanceBias(config) if config.position_bias else None
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.final_norm = make_norm(config) if config.pre_norm else nn.Identity()

    def run(self, tokens: Tensor, inputs: Inputs, recompute: bool, encoded: Tensor | None = None) -> Tensor:
        """Hidden states [rows, width]. The last block works on those rows alone, keys and values aside."""
        config = self.config
        rotaries = {base: rotary_factors(inputs.positions, config.head_size, base) for base in set(config.rotary_bases)}
        bias = None if self.position_bias is None else self.position_bias.table()
        x = self.embeddings(tokens, inputs)
        for layer, block in enumerate(self.blocks):
            rotary = rotaries[config.rotary_bases[layer]] if rotaries else None
            rows = inputs.rows if layer == config.layers - 1 else None
            step = partial(checkpoint, block, use_reentrant=False) if recompute and self.training else block
            x = step(x, inputs, rows, rotary, bias, encoded)
        return self.final_norm(x)


class Transformer(Stack):
    """An encoder, a decoder, or a decoder with an `encoder` before it."""

    def __init__(self, config: ModelConfig):
        super().__init__(config, has_tokens=True)
        if config.encoder:
            self.encoder = Stack(config.encoder, has_tokens=False)
        self.recompute_activations = False

    @property
    def stacks(self) -> list[Stack]:
        return [self.encoder, self] if self.config.encoder_layers else [self]

    def encode(self, source: Inputs) -> Tensor:
        return self.encoder.run(self.embeddings.tokens(source.ids), source, self.recompute_activations)

    def forward(self, inputs: Inputs) -> Tensor:
        encoded = None if inputs.source is None else self.encode(inputs.source)
        return self.run(self.embeddings.tokens(inputs.ids), inputs, self.recompute_activations, encoded)
