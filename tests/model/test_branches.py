from dataclasses import replace

import numpy as np
import pytest
import torch

from lmcli.data.packing import TokenSequence, pack
from lmcli.model import prefix_cache as branches
from lmcli.model.network import Network
from lmcli.model.prefix_cache import PrefixCache, Tree, read_trees
from tests.model.oracle import VOCAB_SIZE, our_network, randomise


@pytest.mark.parametrize("band_rows", [3, 128])
@pytest.mark.parametrize(
    ("arch", "changes"),
    [("gpt1", {}), ("llama", {}), ("llama", {"key_value_heads": 1}), ("llama", {"windows": (4, 2)})],
    ids=["gpt1", "llama", "grouped", "windows"],
)
@torch.inference_mode()
def test_a_tree_gives_the_states_of_its_texts_read_alone(arch, changes, band_rows, monkeypatch):
    monkeypatch.setitem(branches._BAND_ROWS, "cpu", band_rows)
    network = randomise(Network(replace(our_network(arch, ("lm",)).config, **changes)))
    draw = np.random.default_rng(0)
    prefix = draw.integers(VOCAB_SIZE, size=9)
    shapes = [(9, 5, (3, 0, 1)), (0, 1, (0, 0)), (4, 7, (2, 6)), (9, 1, (14,))]
    trees = [
        Tree(shared, draw.integers(VOCAB_SIZE, size=stem), [draw.integers(VOCAB_SIZE, size=n) for n in ends])
        for shared, stem, ends in shapes
    ]

    def alone(ids, last):
        return network(pack([TokenSequence(ids, np.arange(len(ids)))]))[len(ids) - last :]

    expected = []
    for tree in trees:
        context = np.concatenate([prefix[: tree.prefix_length], tree.stem])
        expected += [alone(context, 1), *(alone(np.append(context, ids), len(ids)) for ids in tree.branches)]
    torch.testing.assert_close(
        read_trees(network, PrefixCache(network, prefix), trees), torch.cat(expected), atol=1e-4, rtol=0
    )


@torch.inference_mode()
def test_no_band_is_offered_to_cudnn(monkeypatch):
    offered, attend = [], branches.scaled_dot_product_attention

    def watched(*arguments, **options):
        offered.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(branches, "scaled_dot_product_attention", watched)
    network, ids = randomise(our_network("gpt1", ("lm",))), np.arange(3)
    read_trees(network, PrefixCache(network, ids), [Tree(3, ids, [ids])])
    assert set(offered) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
