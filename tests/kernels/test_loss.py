import pytest
import torch
from torch.nn import functional

from lmcli.kernels import linear
from lmcli.kernels.dropout import dropout, keep_mask
from lmcli.kernels.loss import cpu_tiles as cpu_loss
from lmcli.kernels.loss import operator as loss
from lmcli.kernels.loss import target_scores


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "_LEAST_CHUNK_ROWS", 8)
    monkeypatch.setitem(loss._CHUNK_LOGITS, "cpu", 1)
    monkeypatch.setattr(cpu_loss, "_MOST_ROWS", 8)
    monkeypatch.setattr(cpu_loss, "_TILE_COLUMNS", 4)
    monkeypatch.setitem(target_scores._TILE, "cpu", (8, 5))


# fp32 goes in tiles, and any other type in whole rows, as on a GPU.
both_paths = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["tiles", "rows"])


def operands(rows, dtype=torch.float64):
    torch.manual_seed(rows)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((rows, 6), (11, 6), (11,))]
    return *tensors, torch.randint(11, (rows,))


@pytest.mark.parametrize("rows", [0, 1, 8, 21])
@pytest.mark.parametrize("with_bias", [True, False])
@both_paths
def test_chunked_loss_and_gradients_equal_the_plain_ones(rows, with_bias, dtype):
    hidden, weight, bias, targets = operands(rows, dtype)
    leaves = (hidden, weight, bias) if with_bias else (hidden, weight)
    ours = 0.3 * loss.summed_cross_entropy(hidden, weight, bias if with_bias else None, targets)
    plain = 0.3 * functional.cross_entropy(functional.linear(*leaves), targets, reduction="sum")
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(torch.autograd.grad(ours, leaves), torch.autograd.grad(plain, leaves))


@both_paths
def test_a_frozen_output_layer_gets_no_gradient_and_costs_one_product_less(dtype):
    hidden, weight, bias, targets = operands(21, dtype)
    found, products = [], []
    for own in (weight, weight.detach()):
        with torch.profiler.profile() as profile:
            value = loss.summed_cross_entropy(hidden, own, bias, targets)
        found.append((value, *torch.autograd.grad(value, (hidden, bias))))
        products.append(sum(event.name in ("aten::mm", "aten::addmm", "aten::addmm_") for event in profile.events()))
    torch.testing.assert_close(*found)
    assert products[1] < products[0]


def test_under_autocast_the_loss_and_gradients_stay_fp32():
    *leaves, targets = operands(21, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = loss.summed_cross_entropy(*leaves, targets)
    exact = loss.summed_cross_entropy(*leaves, targets)
    assert mixed != exact
    torch.testing.assert_close(mixed, exact, rtol=0.01, atol=0)
    gradients = [torch.autograd.grad(value, leaves) for value in (mixed, exact)]
    torch.testing.assert_close(*gradients, rtol=0.05, atol=0.1)


@pytest.mark.parametrize("offset", [-300.0, 300.0])
def test_logits_far_from_zero_and_from_each_other_stay_exact(offset):
    hidden, weight, bias, targets = operands(21, torch.float32)
    bias = bias + offset + torch.linspace(-150, 150, 11)
    ours = loss.summed_cross_entropy(hidden, weight, bias, targets)
    plain = functional.cross_entropy(functional.linear(hidden, weight, bias), targets, reduction="sum")
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad(value, (hidden, weight)) for value in (ours, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("with_bias", [True, False])
@pytest.mark.parametrize("rows", [0, 1, 37])
def test_products_through_onednn_equal_the_plain_ones(monkeypatch, rows, with_bias):
    monkeypatch.setattr(linear, "prefers_onednn", lambda: True)
    monkeypatch.setattr(linear, "_LEAST_WEIGHTS", 1)
    wide, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((rows, 40), (30, 20), (30,)))
    given = (wide[:, 3:23], weight[5:], bias[5:] if with_bias else None)  # views, as attention passes them
    ours, plain = linear.linear(*given), functional.linear(*given)
    assert ("OneDnn" in ours.grad_fn.name()) == (rows > 0)
    torch.testing.assert_close(ours, plain)
    leaves, grad = (wide, weight, bias)[: 2 + with_bias], torch.randn_like(plain)
    torch.testing.assert_close(torch.autograd.grad(ours, leaves, grad), torch.autograd.grad(plain, leaves, grad))
    with torch.inference_mode():
        torch.testing.assert_close(linear.linear(*given), plain)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_a_frozen_weights_product_does_not_keep_its_input(monkeypatch):
    monkeypatch.setattr(linear, "prefers_onednn", lambda: True)
    monkeypatch.setattr(linear, "_LEAST_WEIGHTS", 1)
    x, weight, grad = torch.randn(7, 20, requires_grad=True), torch.randn(30, 20)[5:], torch.randn(7, 25)
    product = linear.linear(x, weight)
    assert product.grad_fn.saved_tensors[0] is None
    torch.testing.assert_close(torch.autograd.grad(product, x, grad)[0], grad @ weight)


@both_paths
def test_scores_are_log_probabilities_and_whether_the_target_wins(dtype):
    hidden, weight, bias, targets = operands(40, dtype)
    logits = functional.linear(hidden, weight, bias).detach()
    targets[::2] = logits.argmax(1)[::2]
    log_probs, is_best = target_scores.score_targets(hidden, weight, bias, targets)
    torch.testing.assert_close(log_probs, -functional.cross_entropy(logits, targets, reduction="none"))
    assert is_best.tolist() == (logits.argmax(1) == targets).tolist()


def test_a_target_that_only_ties_is_not_the_best():
    weight = torch.tensor([[1.0], [2.0], *[[0.0]] * 8, [2.0]])
    _, is_best = target_scores.score_targets(torch.ones(3, 1), weight, None, torch.tensor([0, 1, 10]))
    assert not is_best.any()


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
