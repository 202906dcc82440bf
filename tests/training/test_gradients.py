import numpy as np
import pytest
import torch
from torch.nn import functional

from lmcli.data.packing import pack
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import LmcliError
from lmcli.model.architectures import new_config
from lmcli.model.init.weights import new_network
from lmcli.runtime.ranks import Ranks
from lmcli.tasks.base import Example
from lmcli.tasks.pretraining.clm import CausalLanguageModel
from lmcli.training.gradients import Gradients, share_of_rank
from tests.training.short_runs import finetune, logged, pretrain, stopping_at, weights

EXAMPLES = [
    Example(np.arange(10, 10 + length), np.arange(targets), targets=np.arange(20, 20 + targets))
    for length, targets in [(10, 1), (10, 9), (6, 2), (3, 3)]
]


def small_network(dropout=0.0):
    config = new_config("gpt1", vocab_size=40, layers=2, width=64, max_length=16, heads=("lm",), dropout=dropout)
    return new_network(config, "paper", seed=0)


def flat_gradient(network):
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters()])


@pytest.fixture
def objective(toy):
    return CausalLanguageModel(Tokenizer.load(toy["tokenizer"]), 16, None)


@pytest.fixture(scope="module")
def mean_over_targets():
    network = small_network()
    targets = torch.from_numpy(np.concatenate([example.targets for example in EXAMPLES]))
    loss = functional.cross_entropy(network.lm_logits(network(pack(EXAMPLES))), targets)
    loss.backward()
    return loss.detach(), flat_gradient(network)


def limit_memory(monkeypatch, fits):
    """The forward pass fails on batches that do not fit, after earlier ones have left their gradients."""
    summed_losses = CausalLanguageModel.summed_losses

    def limited(self, network, examples):
        if not fits(network, examples):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return summed_losses(self, network, examples)

    monkeypatch.setattr(CausalLanguageModel, "summed_losses", limited)


@pytest.mark.parametrize("capacity", [1, 10, 20, 1000])
def test_micro_batches_give_the_gradient_of_one_batch(objective, mean_over_targets, capacity):
    network = small_network()
    loss = Gradients(network, objective, Ranks(), capacity).compute(EXAMPLES)
    torch.testing.assert_close((loss, flat_gradient(network)), mean_over_targets)


def test_out_of_memory_halves_and_counts_nothing_twice(objective, mean_over_targets, monkeypatch, messages):
    limit_memory(monkeypatch, lambda network, examples: len(examples) == 1)
    network = small_network()
    gradients = Gradients(network, objective, Ranks(), 1000)
    loss = gradients.compute(EXAMPLES)
    torch.testing.assert_close((loss, flat_gradient(network)), mean_over_targets)
    assert messages == [f"Out of memory: going on with micro-batches of {size} tokens." for size in (14, 7)]


def test_one_sequence_too_large_turns_on_activation_checkpointing(objective, mean_over_targets, monkeypatch, messages):
    limit_memory(monkeypatch, lambda network, examples: network.transformer.recompute_activations)
    network = small_network()
    loss = Gradients(network, objective, Ranks(), 1000).compute(EXAMPLES)
    torch.testing.assert_close((loss, flat_gradient(network)), mean_over_targets)
    assert "activation checkpointing" in messages[-1]


def test_a_sequence_that_never_fits_is_explained(objective, monkeypatch):
    limit_memory(monkeypatch, lambda network, examples: False)
    with pytest.raises(LmcliError, match="one sequence does not fit in memory"):
        Gradients(small_network(), objective, Ranks(), 1000).compute(EXAMPLES)


def test_other_errors_are_not_taken_for_lack_of_memory(objective):
    too_long = Example(np.arange(3), np.arange(2), targets=np.arange(3))
    with pytest.raises(RuntimeError):
        Gradients(small_network(), objective, Ranks(), 1000).compute([too_long, Example(np.arange(3), np.arange(3))])


def test_a_resumed_run_keeps_the_micro_batch_that_fitted(toy, tmp_path, monkeypatch, messages):
    limit_memory(monkeypatch, lambda network, examples: len(examples) <= 2)
    pretrain(toy, tmp_path / "whole", "clm", dropout=0.1)
    with stopping_at(3):
        pretrain(toy, tmp_path / "broken", "clm", dropout=0.1)
    messages.clear()
    pretrain(toy, tmp_path / "broken", "clm", dropout=0.1, resume=True)
    assert not [text for text in messages if "Out of memory" in text]
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


def test_activation_checkpointing_gives_the_same_gradient_with_dropout(objective):
    gradients, passes = [], []
    for recompute in (False, True):
        network = small_network(dropout=0.3)
        network.transformer.recompute_activations = recompute
        network.transformer.blocks[0].register_forward_pre_hook(lambda *_, on=recompute: passes.append(on))
        torch.manual_seed(0)
        Gradients(network, objective, Ranks(), 1000).compute(EXAMPLES)
        gradients.append(flat_gradient(network))
    assert passes == [False, True, True]
    assert torch.equal(*gradients)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_every_example_goes_to_one_rank(count):
    shares = [share_of_rank(EXAMPLES, Ranks(index, count)) for index in range(count)]
    assert sorted(id(example) for share in shares for example in share) == sorted(map(id, EXAMPLES))
    assert max(sum(map(len, share)) for share in shares) <= 29 / count + 10


@pytest.mark.parametrize(("train", "task"), [(pretrain, "nsp"), (finetune, "ner")])
def test_micro_batches_do_not_change_a_run(toy, tmp_path, train, task):
    losses = []
    for size in (4096, 40):
        train(toy, tmp_path / str(size), task, dropout=0.0, optimizer="adamw", micro_batch_tokens=size)
        losses.append([entry["loss"] for entry in logged(tmp_path / str(size))])
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
