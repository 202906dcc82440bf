import numpy as np
import pytest
import torch

from lmcli.data.packing import TokenSequence, pack
from lmcli.model.architectures import new_config
from lmcli.model.init.weights import new_network
from lmcli.model.inputs import prepare_inputs


def fast_bert(width):
    config = new_config("bert", vocab_size=500, layers=2, width=width, max_length=64, heads=("lm", "nsp"))
    return new_network(config, "fast", seed=0).requires_grad_(False).eval()


@pytest.mark.parametrize("width", [256, 768])
def test_the_first_two_heads_look_left_and_right(width):
    network = fast_bert(width)
    inputs = prepare_inputs(
        pack([TokenSequence(np.arange(64), np.arange(64))]), network.config, network.device, "torch"
    )
    embeddings = network.transformer.embeddings
    q, k, _ = network.transformer.blocks[0].attention.project(embeddings(embeddings.tokens(inputs.ids), inputs), None)
    offsets = torch.einsum("qhd,khd->hqk", q, k).argmax(-1) - torch.arange(64)
    assert (offsets[0, 1:] == -1).float().mean() > 0.9
    assert (offsets[1, :-1] == 1).float().mean() > 0.9


@pytest.mark.parametrize("width", [128, 256, 768])
def test_pairs_that_share_more_tokens_start_out_likelier_to_be_next(width):
    network, segments = fast_bert(width), np.repeat([0, 1], 30)
    pairs = [TokenSequence(np.r_[0:30, 30 - shared : 60 - shared], np.array([0]), segments) for shared in (0, 6, 15)]
    is_next = network.nsp_logits(network(pack(pairs))).softmax(1)[:, 0]
    assert (is_next.diff() > 0.02).all()
