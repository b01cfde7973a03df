"""Muon against torch's implementation, and its input-whitening preconditioner."""

import pytest
import torch

from loopclip.distill.train.muon import Muon


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_matches_torch_muon(dtype):
    torch.manual_seed(0)
    initial_weights = [torch.randn(shape) for shape in [(48, 16), (16, 64), (48, 16)]]
    actual_weights = [weight.clone() for weight in initial_weights]
    expected_weights = [weight.clone() for weight in initial_weights]

    def build_groups(weights, learning_rates):
        return [
            {"params": [weight], "lr": lr, "weight_decay": 0.3}
            for weight, lr in zip(weights, learning_rates, strict=True)
        ]

    learning_rates = [0.01, 0.02, 0.03]
    optimizer = Muon(build_groups(actual_weights, torch.tensor(learning_rates)), dtype)
    reference = torch.optim.Muon(build_groups(expected_weights, learning_rates), adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        for exponent, (actual, expected) in enumerate(zip(actual_weights, expected_weights, strict=True)):
            actual.grad = torch.randn_like(actual) * 100**exponent
            expected.grad = actual.grad.clone()
        optimizer.step()
        reference.step()
    for initial, actual, expected in zip(initial_weights, actual_weights, expected_weights, strict=True):
        assert (actual - expected).norm() < 0.03 * (expected - initial).norm()


def test_preconditioned_muon_matches_muon_on_whitened_inputs():
    torch.manual_seed(0)
    inputs = torch.randn(50, 8)
    targets = torch.randn(50, 4)
    preconditioner = torch.randn(8, 8).triu() / 3 + torch.eye(8)  # asymmetric, like a Cholesky factor

    def fit_weight(features, state):
        weight = torch.nn.Parameter(torch.zeros(4, 8))
        optimizer = Muon([{"params": [weight], "lr": torch.tensor(0.01), "weight_decay": 0}], torch.float32)
        optimizer.state[weight].update(state)
        for _ in range(5):
            optimizer.zero_grad()
            (features @ weight.T - targets).square().sum().backward()
            optimizer.step()
        return weight

    actual = fit_weight(inputs, {"whitening": preconditioner})
    expected = fit_weight(inputs @ preconditioner, {}) @ preconditioner.T
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)
