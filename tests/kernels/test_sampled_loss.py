import numpy as np
import pytest
import torch
from torch.nn import functional

from lmcli.kernels.loss.sampled import Candidates, CandidateSampler, sampled_cross_entropy

VOCAB = 200
COUNTS = np.append(10_000 // np.arange(1, VOCAB - 9), np.zeros(10, int))


def operands(has_bias=True):
    torch.manual_seed(0)
    hidden, weight = torch.randn(40, 16, requires_grad=True), (0.2 * torch.randn(VOCAB, 16)).requires_grad_()
    bias = torch.from_numpy(np.log(COUNTS + 1.0)).float().requires_grad_() if has_bias else None
    return hidden, weight, bias, torch.multinomial(torch.from_numpy(COUNTS + 1.0), 40, replacement=True)


def test_each_token_is_drawn_as_often_as_its_chance_says():
    sampler, random = CandidateSampler(COUNTS, 50), np.random.default_rng(0)
    draws = [sampler.draw(random) for _ in range(4000)]
    assert {len(draw.ids) for draw in draws} == {50}
    shares = np.bincount(np.concatenate([draw.ids for draw in draws]), minlength=VOCAB) / len(draws)
    assert shares == pytest.approx(np.exp(draws[0].log_chances), abs=0.03)
    assert (shares[0], shares.min() > 0) == (1, True)


@pytest.mark.parametrize("has_bias", [True, False])
def test_with_every_token_drawn_it_is_the_whole_softmax(has_bias):
    hidden, weight, bias, targets = operands(has_bias)
    leaves = [hidden, weight] + [bias] * has_bias
    found = sampled_cross_entropy(hidden, weight, bias, targets, Candidates(np.arange(VOCAB), np.zeros(VOCAB, "f4")))
    wanted = functional.cross_entropy(functional.linear(hidden, weight, bias), targets, reduction="sum")
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found, leaves), torch.autograd.grad(wanted, leaves))


def test_its_value_estimates_the_whole_loss():
    hidden, weight, bias, targets = operands()
    sampler, random = CandidateSampler(COUNTS, 50), np.random.default_rng(0)
    found = [sampled_cross_entropy(hidden, weight, bias, targets, sampler.draw(random)).item() for _ in range(50)]
    wanted = functional.cross_entropy(functional.linear(hidden, weight, bias), targets, reduction="sum")
    assert np.mean(found) == pytest.approx(wanted.item(), rel=0.005)


def test_the_true_shares_are_hardly_pushed_towards_those_that_it_draws_by():
    # The rarest by COUNTS are the commonest here.
    targets = torch.repeat_interleave((3 * torch.linspace(-1, 1, VOCAB).exp()).round().long())
    hidden, weight, sampler = torch.zeros(len(targets), 1), torch.zeros(VOCAB, 1), CandidateSampler(COUNTS, 50)

    def push(correction):
        bias, random = targets.bincount().log().requires_grad_(), np.random.default_rng(0)
        for ids, log_chances in (sampler.draw(random) for _ in range(300)):
            sampled_cross_entropy(hidden, weight, bias, targets, Candidates(ids, correction * log_chances)).backward()
        return bias.grad[VOCAB // 2 :].sum().abs()

    assert push(correction=1) < 0.1 * push(correction=0)
