"""What a fast-recipe rotary model knows before its first step. First weights only: training changes them all.

From random weights, the first few hundred steps go on finding which tokens are alike and where a token's
neighbours are. The first can be counted in seconds, and the second written down.
"""

import numpy as np
import torch
from torch import Tensor

from lmcli.model.config import ModelConfig
from lmcli.model.init.word_vectors import word_vectors
from lmcli.model.layers.attention import SelfAttention
from lmcli.model.network import Network

# These layouts have no biases, so every embedding starts with the same few values, for heads to read instead.
# They sum to zero, and so pass through a layer norm.
_CONSTANT = 1.5 * torch.tensor([1.0, -1.0] * 4)
_BAND, _FREQUENCY_BAND = slice(0, 8), slice(8, 16)
_READER = _CONSTANT / _CONSTANT.square().sum()  # gives 1 from a normed hidden state
_EMBEDDING_LENGTH = 0.8
_NOISE = 0.3  # tells apart the tokens that have the same neighbours, or none
_SHARPNESS = 4.5
_FREQUENCY_GAIN = 8.0


def can_have_head_start(config: ModelConfig) -> bool:
    return bool(config.rotary_bases) and config.width >= 128 and config.head_size >= 32


def _embeddings(config: ModelConfig, ids: np.ndarray, generator: torch.Generator) -> Tensor:
    vectors = word_vectors(ids, config.vocab_size, config.width, generator) * config.width**0.5
    vectors = (vectors + _NOISE * torch.randn(vectors.shape, generator=generator)) / (1 + _NOISE**2) ** 0.5
    vectors[:, _BAND] = _CONSTANT
    return vectors * _EMBEDDING_LENGTH / config.width**0.5


def _attend_to_neighbour(attention: SelfAttention, layer: int, head: int, offset: int) -> None:
    """Query and key are constants in the fast-turning rotary pairs, the query turned on by `offset` places."""
    size, base = attention.config.head_size, attention.config.rotary_bases[layer]
    angles = offset * base ** (-2 * torch.arange(3 * size // 16) / size)
    query, key = (part[head * size :] for part in attention.qkv.weight.chunk(3)[:2])
    firsts, seconds = slice(0, len(angles)), slice(size // 2, size // 2 + len(angles))
    query[firsts, _BAND] = _SHARPNESS * angles.cos()[:, None] * _READER
    query[seconds, _BAND] = _SHARPNESS * angles.sin()[:, None] * _READER
    key[firsts, _BAND] = _SHARPNESS * _READER


def _predict_frequencies(network: Network, log_probs: Tensor) -> None:
    """A decoder's tied output has no bias and no layer before it, so it would start out repeating each token."""
    gains = network.transformer.final_norm.get_parameter("weight")
    gains[1::2] = -1  # a token's product with itself now sums to about zero
    # A band of its own: were the heads' constant to vary with the token, they would prefer frequent to near.
    gains[_FREQUENCY_BAND] = _FREQUENCY_GAIN
    centred = log_probs - log_probs.exp() @ log_probs
    embeddings = network.transformer.embeddings.tokens.weight
    embeddings[:, _FREQUENCY_BAND] = embeddings[:, _BAND] + centred[:, None] * _READER / _FREQUENCY_GAIN


@torch.no_grad()
def give_head_start(network: Network, ids: np.ndarray, log_probs: np.ndarray, seed: int) -> None:
    """`ids` is a sample of the training text, and `log_probs` the unigram model of all of it."""
    config = network.config
    network.transformer.embeddings.tokens.weight.copy_(_embeddings(config, ids, torch.Generator().manual_seed(seed)))
    offsets = (-1, -2) if config.causal else (-1, 1)
    for layer, block in enumerate(network.transformer.blocks):
        assert isinstance(block.attention, SelfAttention)
        for head in range(config.attention_heads):
            if head % 4 < len(offsets):
                _attend_to_neighbour(block.attention, layer, head, offsets[head % 4])
    if config.causal:
        _predict_frequencies(network, torch.from_numpy(log_probs).float())
