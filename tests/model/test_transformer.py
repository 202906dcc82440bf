from dataclasses import replace

import numpy as np
import pytest
import torch

from lmcli.data.packing import TokenSequence, pack
from lmcli.kernels.attention.backends import choose_attention
from lmcli.model.architectures import ARCHITECTURES, new_config
from lmcli.model.init.weights import new_network


def lively_network(arch, **changes):
    config = new_config(arch, vocab_size=50, layers=2, width=64, attention_heads=2, max_length=24, heads=("lm",))
    network = new_network(replace(config, **changes), "paper", seed=0).eval()
    with torch.no_grad():
        for name, weight in network.named_parameters():
            weight *= 8 if name.startswith("transformer.blocks") and weight.dim() == 2 else 1
    return network


def sequences(lengths, every=1):
    draws = [np.random.default_rng(length).integers(50, size=length) for length in lengths]
    return [TokenSequence(ids, np.arange(0, len(ids), every)) for ids in draws]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_row_is_the_same_alone_in_a_batch_and_when_few_rows_are_read(arch):
    network, lengths = lively_network(arch), [1, 24, 7, 7, 2]
    alone = [network(pack([sequence])) for sequence in sequences(lengths)]
    torch.testing.assert_close(network(pack(sequences(lengths))), torch.cat(alone), atol=1e-4, rtol=0)
    few = torch.cat([states[::3] for states in alone])
    torch.testing.assert_close(network(pack(sequences(lengths, every=3))), few, atol=1e-4, rtol=0)


def test_dropout_acts_in_training_only():
    network, packed = lively_network("bert", dropout=0.5, attention_dropout=0.5), pack(sequences([9]))
    assert torch.equal(network(packed), network(packed))
    assert not torch.equal(network.train()(packed), network(packed))


@pytest.mark.parametrize(
    ("arch", "changes"), [("modernbert", {"windows": (None, 3)}), ("llama", {"key_value_heads": 1})]
)
def test_gradients_through_triton_match_sdpa(arch, changes):
    pytest.importorskip("triton")
    packed, gradients = pack(sequences([1, 24, 7], every=2)), []
    for requested in ("torch", "triton"):
        network = lively_network(arch, **changes)
        network.attention_backend = choose_attention(requested, network.device, torch.float32, 32).backend
        loss = network.lm_loss(network(packed), torch.from_numpy(packed.ids[packed.rows]))
        gradients.append(torch.autograd.grad(loss, list(network.parameters())))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
