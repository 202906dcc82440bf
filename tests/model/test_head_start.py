import numpy as np
import pytest
import torch

from lmcli.data.packing import TokenSequence, pack
from lmcli.model.architectures import new_config
from lmcli.model.init.head_start import give_head_start
from lmcli.model.init.weights import new_network
from lmcli.model.init.word_vectors import word_vectors
from lmcli.model.inputs import prepare_inputs
from lmcli.model.layers.positions import rotary_factors, rotate
from lmcli.tasks.pretraining.common.masking import unigram_log_probs

VOCAB = 600
# Three classes of token follow each other in a ring; within a class, low ids are the frequent ones.
TEXT = np.minimum(np.random.default_rng(0).geometric(0.02, 60_000), 199) + 200 * (np.arange(60_000) % 3)


def started(arch, width, text=TEXT):
    config = new_config(arch, vocab_size=VOCAB, layers=2, width=width, max_length=64, heads=("lm",))
    network = new_network(config, "fast", seed=0).requires_grad_(False).eval()
    give_head_start(network, text, unigram_log_probs(np.bincount(text, minlength=VOCAB)), seed=0)
    return network


def vectors(text):
    return word_vectors(text, VOCAB, 32, torch.Generator().manual_seed(0))


def test_tokens_with_like_neighbours_get_like_vectors():
    frequent = vectors(TEXT).view(3, 200, -1)[:, 1:30]
    likeness = torch.einsum("aiw,bjw->ab", frequent, frequent) / 29**2
    assert likeness.diag().min() > 0.3 > 0 > (likeness - torch.eye(3)).max()


def test_a_small_change_in_the_counts_is_a_small_change_in_the_vectors():
    assert (vectors(TEXT) - vectors(TEXT[:-1])).abs().mean() < 0.003


@pytest.mark.parametrize(("arch", "offsets"), [("modernbert", [-1, 1]), ("llama", [-1, -2])])
@pytest.mark.parametrize("width", [128, 512])
def test_the_first_two_heads_look_at_neighbours(arch, offsets, width):
    network = started(arch, width)
    inputs = prepare_inputs(pack([TokenSequence(TEXT[:64], np.arange(64))]), network.config, network.device, "torch")
    block, rotary = network.transformer.blocks[0], rotary_factors(inputs.positions, 64, network.config.rotary_bases[0])
    embeddings = network.transformer.embeddings
    q, k, _ = block.attention.project(block.attention_norm(embeddings(embeddings.tokens(inputs.ids), inputs)), None)
    scores = torch.einsum("qhd,khd->hqk", rotate(q, *rotary), rotate(k, *rotary))
    seen = (scores.argmax(-1) - torch.arange(64))[:2, 2:-2]
    assert (seen == torch.tensor(offsets)[:, None]).float().mean() > 0.8


def test_a_decoder_starts_near_the_unigram_model():
    network, text = started("llama", 256), TEXT[:1024].reshape(-1, 64)
    hidden = network(pack([TokenSequence(row[:-1], np.arange(63)) for row in text]))
    loss = network.lm_loss(hidden, torch.from_numpy(text[:, 1:].ravel())) / len(hidden)
    assert loss == pytest.approx(-unigram_log_probs(np.bincount(TEXT))[TEXT].mean(), abs=0.6)


@pytest.mark.parametrize("text", [[5], [5, 5], [5, 6, 7] * 50], ids=["one token", "one pair", "three tokens"])
def test_a_corpus_of_next_to_nothing_gives_distinct_finite_embeddings(text):
    embeddings = started("llama", 128, np.array(text)).transformer.embeddings.tokens.weight
    assert embeddings.isfinite().all()
    assert torch.pdist(embeddings).min() > 0.1
