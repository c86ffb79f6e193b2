import pytest
import torch

from avalanche_sparsegpm.core.distillation.step_limit import limit_step_size


def minimize_square(learning_rate, has_overshot=False):
    weight = torch.ones(3, requires_grad=True)
    optimizer, loss = torch.optim.SGD([weight], learning_rate), weight.square().sum() / 2
    loss.backward()
    has_overshot = limit_step_size(optimizer, loss.detach(), has_overshot)
    optimizer.step()
    return float(weight.detach()[0]), has_overshot


def test_stable_step_is_unchanged():
    assert minimize_square(1.5) == (-0.5, False)
    assert minimize_square(0.5, has_overshot=True) == (0.5, True)


@pytest.mark.parametrize(("learning_rate", "has_overshot"), [(100.0, False), (1.5, True)])
def test_overshooting_step_stops_at_the_minimum(learning_rate, has_overshot):
    assert minimize_square(learning_rate, has_overshot) == (pytest.approx(0, abs=1e-6), True)
