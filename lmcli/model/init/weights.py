"""First weights for a new network, or for the new head of a trained one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from lmcli.model.config import ModelConfig
from lmcli.model.init.circuits import add_circuits, has_room_for_circuits
from lmcli.model.network import Network

Style = Literal["paper", "fast"]
_STD = 0.02


@torch.no_grad()
def _draw(name: str, weight: Tensor, config: ModelConfig, style: Style, generator: torch.Generator) -> None:
    if weight.dim() == 1:
        weight.fill_(1 if name.endswith("norm.weight") else 0)
    elif style == "fast" and name.endswith(".out.weight"):
        weight.zero_()  # every block starts as the identity
    elif style == "paper" and not config.causal:
        nn.init.trunc_normal_(weight, std=_STD, a=-2 * _STD, b=2 * _STD, generator=generator)
    else:
        weight.normal_(std=_STD, generator=generator)


def new_network(config: ModelConfig, style: Style, seed: int) -> Network:
    network = Network(config)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in network.named_parameters():
        _draw(name, weight, config, style, generator)
    if style == "fast" and has_room_for_circuits(config):
        add_circuits(network, generator)
    return network


def with_new_heads(trained: Network, config: ModelConfig, seed: int) -> Network:
    """A network of `config` that takes over every weight it shares with `trained`, the classifier aside."""
    network = Network(config)
    kept = {name: weight for name, weight in trained.state_dict().items() if not name.startswith("classifier.")}
    generator = torch.Generator().manual_seed(seed)
    for name, weight in network.named_parameters():
        if name in kept:
            weight.data = kept[name]
        else:
            _draw(name, weight, config, "paper", generator)
    return network


def first_layers(trained: Network, layers: int) -> Network:
    """The lowest blocks of a network, under its own heads. An encoder before them keeps the same share of its own."""
    whole = trained.config
    config = replace(whole, layers=layers, windows=whole.windows[:layers], rotary_bases=whole.rotary_bases[:layers])
    config = replace(config, encoder_layers=-(-whole.encoder_layers * layers // whole.layers))
    network, weights = Network(config), trained.state_dict()
    network.load_state_dict({name: weights[name] for name in network.state_dict()}, assign=True)
    return network


@torch.no_grad()
def add_tokens(network: Network, like: Mapping[int, Sequence[int]]) -> None:
    """Grow trained weights to the config's vocabulary. Each new token starts as the mean of those that it is `like`."""
    for name, weight in network.named_parameters():
        if name.startswith(("transformer.embeddings.tokens.", "lm_output.", "lm_bias")):
            grown = torch.cat([weight, weight.new_zeros(network.config.vocab_size - len(weight), *weight.shape[1:])])
            for index, others in like.items():
                grown[index] = weight[list(others)].mean(dim=0)
            weight.data = grown


@torch.no_grad()
def set_output_bias(network: Network, log_probs: np.ndarray) -> None:
    """Start as the unigram model, so that no steps go on learning word frequencies."""
    if network.lm_bias is not None:
        network.lm_bias.copy_(torch.from_numpy(log_probs - log_probs.mean()))
