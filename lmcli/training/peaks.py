"""What a GPU could do at most, and what a step asks of it."""

import re
from collections.abc import Sequence

import numpy as np
import torch

from lmcli.data.packing import TokenSequence
from lmcli.model.config import ModelConfig
from lmcli.tasks.base import Example
from lmcli.tasks.supervised.common.base import sequences_of

# The makers' TFLOP/s for dense bf16 or fp16 products summed in fp32: half of the figures "with sparsity".
# A key is words of the device's name, and the first key whose words all occur in it counts.
_PEAKS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H100 NVL": 835,
    "H100 PCIE": 756,
    "H100": 989,
    "H800 PCIE": 756,
    "H800": 989,
    "H20": 148,
    "L40S": 362,
    "L40": 181,
    "L20": 119.5,
    "L4": 121,
    "A100": 312,
    "A800": 312,
    "A40": 149.7,
    "A30": 165,
    "A10": 125,
    "RTX A6000": 154.8,
    "RTX 5090": 209.5,
    "RTX 4090": 165.2,
    "RTX 3090": 71,
    "T4": 65,
    "V100 PCIE": 112,
    "V100": 125,
    "MI300X": 1307,
}
# Slices and variants that carry a listed name, but not its speed.
_VARIANTS = {"MIG", "LAPTOP", "TI", "D"}


def peak_of(name: str) -> float | None:
    """Operations a second of the GPU that has this name."""
    words = set(re.findall(r"[A-Z0-9]+", name.upper()))
    if words & _VARIANTS:
        return None
    return next((peak * 1e12 for key, peak in _PEAKS.items() if words.issuperset(key.split())), None)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype == torch.float32:
        return None
    return peak_of(torch.cuda.get_device_name(device))


def _pairs_seen(lengths: np.ndarray, window: int | None, causal: bool) -> float:
    """Pairs of a query and a key that it sees."""
    reach = lengths - 1 if window is None else np.minimum(lengths - 1, window)
    earlier = reach * lengths - reach * (reach + 1) / 2
    return float((lengths + earlier * (1 if causal else 2)).sum())


def _stack_multiplications(config: ModelConfig, lengths: np.ndarray, rows: int) -> tuple[float, float]:
    """Those with weights, and those of self-attention."""
    tokens, with_weights, in_attention = int(lengths.sum()), 0.0, 0.0
    query_width, key_width = (heads * config.head_size for heads in (config.attention_heads, config.key_value_heads))
    per_query = config.width * (2 * query_width + config.mlp_width * (3 if config.gated else 2))
    for layer in range(config.layers):
        queries = rows if layer == config.layers - 1 else tokens
        pairs = _pairs_seen(lengths, config.window(layer), config.causal) * queries / max(1, tokens)
        with_weights += queries * per_query + 2 * tokens * config.width * key_width
        in_attention += 2 * pairs * query_width
    return with_weights, in_attention


def _source_multiplications(
    config: ModelConfig, encoder: ModelConfig, sequences: Sequence[TokenSequence]
) -> np.ndarray:
    """The same two for the encoder and for cross-attention. Neighbours with one source share its encoding."""
    sources = [own.ids if own.source is None else own.source for own in sequences]
    encoded = np.array([len(own) for at, own in enumerate(sources) if at == 0 or own is not sources[at - 1]])
    queries = np.array([(config.layers - 1) * len(own.ids) + len(own.rows) for own in sequences])  # in all layers
    inner = config.attention_heads * config.head_size
    with_weights = config.width * (queries.sum() + config.layers * encoded.sum())
    crossing = 2 * inner * np.array([with_weights, queries @ np.array(list(map(len, sources)))], float)
    return crossing + _stack_multiplications(encoder, encoded, int(encoded.sum()))


def step_flops(config: ModelConfig, examples: Sequence[Example], has_lora: bool = False) -> float:
    """The products of a forward and backward pass. Filler, recomputation, skipped rows and factors count nothing."""
    sequences = list(sequences_of(examples))
    rows = sum(len(sequence.rows) for sequence in sequences)
    multiplications = np.array(_stack_multiplications(config, np.array([len(own.ids) for own in sequences]), rows))
    if config.encoder and sequences:
        multiplications += _source_multiplications(config, config.encoder, sequences)
    with_weights, in_attention = multiplications.tolist()
    if "lm" in config.heads:
        with_weights += rows * config.width * (config.vocab_size + config.width * ("lm" in config.transform_before))
    return (4 if has_lora else 6) * with_weights + 6 * in_attention  # a frozen weight needs no gradient
