import pytest
import torch
from torch.nn import functional

from lmcli.kernels import loss
from lmcli.kernels.dropout import dropout, keep_mask


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_MIN_CHUNK_ROWS", 8)
    monkeypatch.setitem(loss._CHUNK_LOGITS, "cpu", 1)


def operands(rows, dtype=torch.float64):
    torch.manual_seed(rows)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((rows, 6), (11, 6), (11,))]
    return *tensors, torch.randint(11, (rows,))


@pytest.mark.parametrize("rows", [0, 1, 8, 21])
@pytest.mark.parametrize("with_bias", [True, False])
def test_chunked_loss_and_gradients_equal_the_plain_ones(rows, with_bias):
    hidden, weight, bias, targets = operands(rows)
    leaves = (hidden, weight, bias) if with_bias else (hidden, weight)
    ours = 0.3 * loss.summed_cross_entropy(hidden, weight, bias if with_bias else None, targets)
    plain = 0.3 * functional.cross_entropy(functional.linear(*leaves), targets, reduction="sum")
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(torch.autograd.grad(ours, leaves), torch.autograd.grad(plain, leaves))


def test_under_autocast_the_loss_and_gradients_stay_fp32():
    *leaves, targets = operands(21, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = loss.summed_cross_entropy(*leaves, targets)
    exact = loss.summed_cross_entropy(*leaves, targets)
    assert mixed != exact
    torch.testing.assert_close(mixed, exact, rtol=0.01, atol=0)
    gradients = [torch.autograd.grad(value, leaves) for value in (mixed, exact)]
    torch.testing.assert_close(*gradients, rtol=0.05, atol=0.1)


def test_scores_are_log_probabilities_and_whether_the_target_wins():
    hidden, weight, bias, targets = operands(40)
    logits = functional.linear(hidden, weight, bias).detach()
    targets[::2] = logits.argmax(1)[::2]
    log_probs, is_best = loss.score_targets(hidden, weight, bias, targets)
    torch.testing.assert_close(log_probs, -functional.cross_entropy(logits, targets, reduction="none"))
    assert is_best.tolist() == (logits.argmax(1) == targets).tolist()


def test_dropout_has_its_rate_keeps_the_mean_and_follows_the_seed():
    mask = keep_mask((401, 499), 0.1, seed=3)
    assert (mask == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert mask.mean() == pytest.approx(1, abs=0.004)
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws += [dropout(torch.ones(200), 0.5), dropout(torch.ones(200), 0.5)]
    assert torch.equal(draws[0], draws[2])
    assert not torch.equal(draws[0], draws[1])
