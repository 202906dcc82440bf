import pytest
import torch

from lmcli.training.muon import Muon, orthogonalise
from lmcli.training.parallel.weights import Weights


@pytest.mark.parametrize("columns", [32, 48, 128])
def test_orthogonalising_maps_each_singular_value_through_the_quintic(columns):
    torch.manual_seed(0)
    # Singular values over four decades, as in a real gradient.
    matrices = torch.logspace(0, -4, 32)[:, None] * torch.randn(3, 32, columns)
    matrices = torch.linalg.qr(torch.randn(32, 32))[0] @ matrices
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalise(matrices).double(), left * values[:, None] @ right, atol=1e-3, rtol=0)


def test_bf16_gives_nearly_the_same_update():
    matrices = torch.randn(2, 32, 128, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(orthogonalise(matrices, in_bf16=True), orthogonalise(matrices), atol=0.02, rtol=0)


def test_a_zero_gradient_gives_a_zero_update():
    assert not orthogonalise(torch.zeros(1, 4, 16)).any()


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)])
def test_steps_follow_torchs_muon(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    optimizers = (
        Muon([ours], 0.01, 0.1, Weights(None)),
        torch.optim.Muon([theirs], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()
