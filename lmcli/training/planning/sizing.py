"""How long a pretraining will take, and the length to take when the user gives none."""

from lmcli.model.config import ModelConfig

# The share of the measured matrix-product rate that a whole step reaches, roughly.
_EFFICIENCY = {"cpu": 0.55, "mps": 0.3, "cuda": 0.25}
# What Python and small operations cost in a step, however few its tokens.
_OVERHEAD_SECONDS_PER_LAYER = {"cpu": 0.012, "mps": 0.004, "cuda": 0.002}
_BUDGET_SECONDS = {"cpu": 3600, "mps": 2 * 3600, "cuda": 8 * 3600}
_CANDIDATES_PER_WIDTH = 8


def block_parameters(config: ModelConfig) -> int:
    attention = 2 * config.head_size * (config.attention_heads + config.key_value_heads)
    return config.layers * config.width * (attention + config.mlp_width * (3 if config.gated else 2))


def candidate_count(config: ModelConfig) -> int | None:
    """Of a sampled softmax that costs less than a block, or None where the whole vocabulary is hardly more."""
    count = _CANDIDATES_PER_WIDTH * config.width
    return count if config.vocab_size > 2 * count else None


def token_rate(config: ModelConfig, length: int, read_share: float, flops: float, device: str) -> float:
    """Training tokens a second. `read_share` is the share of all tokens' logits that are computed."""
    attention = 2 * config.layers * config.width * length
    per_token = 6 * (block_parameters(config) + attention + read_share * config.vocab_size * config.width)
    return flops * _EFFICIENCY[device] / per_token


def estimated_seconds(config: ModelConfig, steps: int, tokens_per_step: int, rate: float, device: str) -> float:
    return steps * (tokens_per_step / rate + config.layers * _OVERHEAD_SECONDS_PER_LAYER[device])


def step_seconds(
    config: ModelConfig, length: int, mask_rate: float, candidates: int | None, tokens: int, flops: float, device: str
) -> float:
    """Of a pretraining step of `tokens`, in sequences of `length`."""
    read_share = (1.0 if config.causal else mask_rate) * (candidates or config.vocab_size) / config.vocab_size
    return estimated_seconds(config, 1, tokens, token_rate(config, length, read_share, flops, device), device)


def automatic_tokens(useful_tokens: int, rate: float, device: str) -> float:
    return min(useful_tokens, rate * _BUDGET_SECONDS[device])
