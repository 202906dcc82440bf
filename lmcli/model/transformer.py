"""The one transformer. Activations are [tokens, width]; only attention knows where sequences end."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmcli.kernels.dropout import dropout
from lmcli.model.config import ModelConfig
from lmcli.model.inputs import Inputs
from lmcli.model.layers import ACTIVATIONS, Embedding, Linear, make_norm
from lmcli.model.layers.attention import Context, CrossAttention, SelfAttention
from lmcli.model.layers.positions import POSITION_BIASES, rotary_factors

_FP16_HEADROOM = 64


class Embeddings(nn.Module):
    def __init__(self, config: ModelConfig, has_tokens: bool):
        super().__init__()
        self.config = config
        width, table_size = config.table_width, config.max_length + config.position_offset
        if has_tokens:
            self.tokens = Embedding(config.vocab_size, width)
        self.positions = Embedding(table_size, width) if config.has_position_table else None
        self.segments = Embedding(config.segment_count, width) if config.segment_count else None
        self.norm = make_norm(config, width) if config.embedding_norm else nn.Identity()
        self.projection = Linear(width, config.width) if config.embedding_width else None

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        """`x` is the tokens' own vectors, since two stacks share one table."""
        if self.config.scaled_embeddings:
            x = x * self.config.width**0.5
        if self.segments is not None:
            x = x + self.segments(inputs.segments)
        if self.positions is not None:
            x = x + self.positions(inputs.positions + self.config.position_offset)
        x = dropout(self.norm(x), self.config.dropout * self.training)
        return x if self.projection is None else self.projection(x).to(x.dtype)  # the residual stream stays in fp32


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.config = config
        self.activation = ACTIVATIONS[config.activation]
        # When gated, the first half of `up` goes through the activation and the second multiplies it.
        self.up = Linear(config.width, config.mlp_width * (2 if config.gated else 1), bias=config.mlp_bias)
        self.out = Linear(config.mlp_width, config.width, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, *value = self.up(x).chunk(2, dim=-1) if self.config.gated else (self.up(x),)
        x = self.activation(gate)
        # T5's sums here pass fp16's largest number. With no bias, they can be made small and scaled back in fp32.
        shrinks = x.dtype == torch.float16 and self.config.family == "t5"
        x = x / _FP16_HEADROOM if shrinks else x
        x = self.out(dropout(x * value[0] if value else x, self.config.mlp_dropout * self.training))
        return x.float() * _FP16_HEADROOM if shrinks else x


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int):
        super().__init__()
        self.config = config
        already_normed = layer == 0 and config.pre_norm and config.embedding_norm
        self.attention_norm = nn.Identity() if already_normed else make_norm(config)
        self.attention = SelfAttention(config)
        if config.encoder_layers:
            self.cross_attention_norm = make_norm(config)
            self.cross_attention = CrossAttention(config)
        self.mlp_norm = make_norm(config)
        self.mlp = Mlp(config)

    def _add(self, residual: Tensor, norm: nn.Module, branch: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        rate = self.config.dropout * self.training
        if self.config.pre_norm:
            return residual + dropout(branch(norm(x), *rest), rate)
        return norm(residual + dropout(branch(x, *rest), rate))

    def encoded_keys_and_values(self, encoded: Tensor) -> tuple[Tensor, ...]:
        """For a cache. Sharded weights are gathered only around a block's own methods."""
        return self.cross_attention.keys_and_values(encoded)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return (context.compiled_block or Block.compute)(self, x, context)

    def compute(self, x: Tensor, context: Context) -> Tensor:
        residual = x if context.rows is None else x.index_select(0, context.rows)
        x = self._add(residual, self.attention_norm, self.attention, x, context)
        if self.config.encoder_layers:
            x = self._add(x, self.cross_attention_norm, self.cross_attention, x, context)
        return self._add(x, self.mlp_norm, self.mlp, x)


class Stack(nn.Module):
    def __init__(self, config: ModelConfig, has_tokens: bool):
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config, has_tokens)
        self.position_bias = POSITION_BIASES[config.position_bias](config) if config.position_bias else None
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.block_count))
        self.final_norm = make_norm(config) if config.pre_norm else nn.Identity()
        self.compiled_block: Callable[..., Tensor] | None = None  # set during a pass that is compiled block by block

    def run(self, tokens: Tensor, inputs: Inputs, recompute: bool, encoded: Tensor | None = None) -> Tensor:
        """Hidden states [rows, width]. The last block works on those rows alone, keys and values aside."""
        config = self.config
        rotaries = {
            base: rotary_factors(inputs.positions, config.head_size, base, config.rotary_scaling)
            for base in set(config.rotary_bases)
        }
        bias = None if self.position_bias is None else self.position_bias.for_pass(inputs.reach)
        x = self.embeddings(tokens, inputs)
        for layer in range(config.layers):
            block = self.blocks[layer % config.block_count]
            rotary = rotaries[config.rotary_bases[layer]] if rotaries else None
            rows = inputs.rows if layer == config.layers - 1 else None
            step = partial(checkpoint, block, use_reentrant=False) if recompute and self.training else block
            x = step(x, Context(inputs, layer, rows, rotary, bias, encoded, self.compiled_block))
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
