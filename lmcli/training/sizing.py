"""How long a pretraining will take, and the size and length to take when the user gives none."""

from collections.abc import Callable

from lmcli.model.architectures import SIZES
from lmcli.model.config import ModelConfig

# The share of the measured matrix-product rate that a whole step reaches, roughly.
_EFFICIENCY = {"cpu": 0.55, "mps": 0.3, "cuda": 0.25}
# What Python and small operations cost in a step, however few its tokens.
_OVERHEAD_SECONDS_PER_LAYER = {"cpu": 0.012, "mps": 0.004, "cuda": 0.002}
_BUDGET_SECONDS = {"cpu": 3600, "mps": 2 * 3600, "cuda": 8 * 3600}
# Passes over a corpus before more of them mostly memorise it. New masks make each pass partly new.
_USEFUL_PASSES = {"clm": 6, "mlm": 20, "nsp": 20}
# A size is only chosen if it would see this many tokens for each parameter of its blocks.
_TOKENS_PER_PARAMETER = {"clm": 2, "mlm": 5, "nsp": 5}


def block_parameters(config: ModelConfig) -> int:
    attention = 2 * config.head_size * (config.attention_heads + config.key_value_heads)
    return config.layers * config.width * (attention + config.mlp_width * (3 if config.gated else 2))


def token_rate(config: ModelConfig, length: int, read_share: float, flops: float, device: str) -> float:
    """Training tokens a second. `read_share` is the share of tokens that go through the output layer."""
    attention = 2 * config.layers * config.width * length
    per_token = 6 * (block_parameters(config) + attention + read_share * config.vocab_size * config.width)
    return flops * _EFFICIENCY[device] / per_token


def estimated_seconds(config: ModelConfig, steps: int, tokens_per_step: int, rate: float, device: str) -> float:
    return steps * (tokens_per_step / rate + config.layers * _OVERHEAD_SECONDS_PER_LAYER[device])


def automatic_tokens(objective: str, corpus_tokens: int, rate: float, device: str, continuing: bool) -> float:
    passes = 1 if continuing else _USEFUL_PASSES[objective]
    return min(passes * corpus_tokens, rate * _BUDGET_SECONDS[device])


def automatic_size(objective: str, config_of: Callable[[str], ModelConfig], tokens_for: Callable[[str], float]) -> str:
    """The largest size that the run has enough tokens for."""
    needed = _TOKENS_PER_PARAMETER[objective]
    fitting = [size for size in SIZES if tokens_for(size) >= needed * block_parameters(config_of(size))]
    return fitting[-1] if fitting else next(iter(SIZES))
