"""The optimizers that avoid torch._dynamo, against torch's and timm's."""

import pytest
import torch
from timm.optim.muon import zeropower_via_newtonschulz

from loopclip.runtime.optimizer import NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS, FusedAdamW, orthogonalize


def train_with_loss_scaling(create_optimizer):
    """Return the weights and optimizer state after steps that include an overflow and a reload."""
    torch.manual_seed(0)
    weights = [torch.randn(shape, requires_grad=True) for shape in [(3,), (4, 5), (7,)]]
    groups = [
        {"params": weights[:2], "lr": torch.tensor(0.1), "weight_decay": 0.3},
        {"params": weights[2:], "lr": torch.tensor(0.02), "weight_decay": 0.0},
    ]
    optimizer = create_optimizer(groups)
    scaler = torch.amp.GradScaler("cpu")
    for step, loss_factor in enumerate([1, 2, torch.inf, 3, 1]):
        if step == 4:
            state_dict = optimizer.state_dict()
            optimizer = create_optimizer(groups)
            optimizer.load_state_dict(state_dict)
        optimizer.zero_grad()
        scaler.scale(loss_factor * sum(weight.sin().sum() for weight in weights[1:])).backward()
        scaler.step(optimizer)
        scaler.update()
    return weights, optimizer.state_dict()["state"]


def test_fused_adamw_matches_torch_exactly():
    actual = train_with_loss_scaling(lambda groups: FusedAdamW(groups, (0.8, 0.98), 1e-6))
    expected = train_with_loss_scaling(
        lambda groups: torch.optim.AdamW(groups, betas=(0.8, 0.98), eps=1e-6, fused=True)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert [state["step"] for state in actual[1].values()] == [4, 4]


@pytest.mark.parametrize("shape", [(3, 16, 40), (2, 40, 16), (1, 8, 8)])
def test_orthogonalize_matches_timm(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    matrices[1:2] = 0
    coefficients = [NEWTON_SCHULZ_COEFFICIENTS]
    expected = zeropower_via_newtonschulz(matrices, NEWTON_SCHULZ_STEPS, coefficients, dtype=torch.float32)
    torch.testing.assert_close(orthogonalize(matrices), expected)
