"""Attention patterns that a fast-recipe BERT starts with. They are first weights only: training changes them all.

From random weights, learned positions take thousands of steps to tell a token who its neighbours are, and
next-sentence prediction, with one bit of signal for each pair, stays at chance for far longer.
"""

import torch
from torch import Tensor

from lmcli.model.config import ModelConfig
from lmcli.model.layers.attention import SelfAttention
from lmcli.model.network import Network

# The hidden state starts out in separate bands, so that a head can read one thing without the others' noise.
_POSITION, _SEGMENT, _TWINS_SEGMENT, _OVERLAP, _TOKEN = (
    slice(0, 32),
    slice(32, 40),
    slice(40, 48),
    slice(48, 56),
    slice(56, None),
)
_BAND = 8
_FREQUENCIES = 2 * 200 ** (-torch.arange(16) / 16)


def has_room_for_circuits(config: ModelConfig) -> bool:
    return config.family == "bert" and not config.causal and config.width >= 128 and config.head_size >= 32


def _head(network: Network, layer: int, head: int) -> tuple[Tensor, ...]:
    """Views of one head's query, key and value weights [head_size, width], query bias, and output columns."""
    attention = network.transformer.blocks[layer].attention
    assert isinstance(attention, SelfAttention)
    own = slice(head * network.config.head_size, (head + 1) * network.config.head_size)
    weights = (part[own] for part in attention.qkv.weight.chunk(3))
    return *weights, attention.qkv.bias[own], attention.out.weight[:, own]


def _separate_embeddings(network: Network, generator: torch.Generator) -> None:
    embeddings = network.transformer.embeddings
    assert embeddings.positions is not None and embeddings.segments is not None
    embeddings.tokens.weight.normal_(std=0.06, generator=generator)[:, : _TOKEN.start] = 0
    embeddings.segments.weight.zero_()[:, _SEGMENT] = torch.tensor([[0.12], [-0.12]])
    angles = torch.arange(network.config.max_length)[:, None] * _FREQUENCIES
    embeddings.positions.weight.zero_()[:, _POSITION] = 0.15 * torch.cat([angles.cos(), angles.sin()], dim=1)


def _attend_to_neighbour(network: Network, layer: int, head: int, offset: int) -> None:
    """The query is the position's sinusoids, turned on by `offset` places."""
    query, key, *_ = _head(network, layer, head)
    cos, sin = (offset * _FREQUENCIES).cos().diag(), (offset * _FREQUENCIES).sin().diag()
    query[_POSITION, _POSITION] += 1.2 * torch.cat([torch.cat([cos, -sin], dim=1), torch.cat([sin, cos], dim=1)])
    key[_POSITION, _POSITION] += 1.2 * torch.eye(_POSITION.stop)


def _attend_to_twins(network: Network, layer: int, head: int, sharpness: float, generator: torch.Generator) -> None:
    """Query and key are the same projection of the token, so it attends to itself and to its repeats."""
    query, key, *_ = _head(network, layer, head)
    std = sharpness / (network.config.width - _TOKEN.start) ** 0.5
    query.normal_(std=std, generator=generator)[:, : _TOKEN.start] = 0
    key.copy_(query)


def _count_shared_tokens(network: Network, generator: torch.Generator) -> None:
    """Lead the share of the second segment's tokens that recur in the first to the next-sentence head."""
    last_head, identity = network.config.attention_heads - 1, torch.eye(_BAND)
    # First block: each token notes the mean segment of its twins.
    _attend_to_twins(network, 0, min(2, last_head), 1.7, generator)
    _, _, value, _, out = _head(network, 0, min(2, last_head))
    value[:_BAND].zero_()[:, _SEGMENT] = identity
    out[_TWINS_SEGMENT, :_BAND] = identity
    # Last block: average, over the second segment, how far that is from the token's own segment.
    _, key, value, query_bias, out = _head(network, -1, last_head)
    query_bias[:_BAND], key[:_BAND, _SEGMENT] = 2, -identity
    value[:_BAND, _TWINS_SEGMENT], value[:_BAND, _SEGMENT] = identity, -identity
    out[_OVERLAP, :_BAND] = 2 * identity
    network.pooler.weight[:_BAND].zero_()[:, _OVERLAP] = 0.1
    network.pooler.bias[:_BAND] = -0.8
    network.nsp.weight[:, :_BAND] = torch.tensor([[0.15], [-0.15]])


@torch.no_grad()
def add_circuits(network: Network, generator: torch.Generator) -> None:
    """Of every four heads, one looks left, one right, one at repeats of its token, and one stays random."""
    config = network.config
    _separate_embeddings(network, generator)
    for layer in range(config.layers):
        for head in range(config.attention_heads):
            if head % 4 < 2:
                _attend_to_neighbour(network, layer, head, offset=1 if head % 4 else -1)
            elif head % 4 == 2:
                _attend_to_twins(network, layer, head, 1.1, generator)
    if "nsp" in config.heads and config.layers > 1:
        _count_shared_tokens(network, generator)
