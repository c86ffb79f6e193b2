import pytest
import torch
from torch import nn

from avalanche_sparsegpm.core.distillation.kl_multiplier import KLMultiplier
from avalanche_sparsegpm.core.distillation.sparse_teacher import compute_divergences, record_teacher
from avalanche_sparsegpm.core.distillation.token_distillation import TokenDistillation


def create_logits_function(table):
    """A bigram model, with one row of logits per previous token."""
    return lambda token_ids, position_count: table[token_ids]


def compute_kl(teacher, student, prompts=((0,),), continuations=((1,),)):
    sequences = record_teacher(create_logits_function(teacher), prompts, continuations)
    return torch.cat([item.kl for item in compute_divergences(create_logits_function(student), sequences)])


def compute_exact_kl(teacher, student):
    return (teacher.softmax(1) * (teacher.log_softmax(1) - student.log_softmax(1))).sum(1)


@pytest.mark.parametrize("vocabulary_size", [10, 500])
def test_kl_is_exact_for_small_vocabulary_and_lower_bound_otherwise(vocabulary_size):
    teacher = 3 * torch.randn(10, vocabulary_size)
    student = teacher + torch.randn_like(teacher)
    actual = compute_kl(teacher, student, [[1, 2, 3], [4]], [[5], [6, 7, 8, 9]])
    expected = compute_exact_kl(teacher, student)[[3, 4, 6, 7, 8]]
    assert (actual <= expected + 2e-3).all()
    assert (actual >= (0.99 if vocabulary_size == 10 else 0.7) * expected).all()


def test_kl_and_gradient_vanish_at_teacher_with_masked_tokens():
    teacher = torch.randn(1, 40).index_fill(1, torch.arange(20, 40), -torch.inf)
    student = teacher.clone().requires_grad_()
    (kl := compute_kl(teacher, student)).backward()
    assert kl.abs() < 1e-5
    assert student.grad.abs().max() < 1e-3


def test_kl_detects_one_token_that_takes_the_tail_mass():
    teacher = torch.cat([torch.full((1, 32), 3.0), torch.zeros(1, 640)], 1)
    student = teacher.masked_fill(teacher == 0, -5).index_fill(1, torch.tensor(100), torch.tensor(640.0).log())
    assert compute_kl(teacher, student) > 1


def test_multiplier_converges_and_recovers_from_saturation():
    multiplier = KLMultiplier(0.02)
    for _ in range(1000):
        multiplier.update_weight(0.0)
    assert not multiplier.is_active
    for _ in range(300):
        multiplier.update_weight(0.1 / multiplier.weight)
    assert multiplier.weight == pytest.approx(5, rel=0.01)


@pytest.mark.parametrize("max_kl", [0.02, 0.2])
def test_plain_loop_holds_budget_on_held_out_sequences(max_kl):
    table = nn.Parameter(torch.randn(8, 8))
    compute_logits, token_ids = create_logits_function(table), torch.randint(8, (48, 17)).tolist()
    sequences = record_teacher(compute_logits, [row[:1] for row in token_ids], [row[1:] for row in token_ids])
    distillation, optimizer = TokenDistillation(sequences[:32], sequences[32:], max_kl), torch.optim.Adam([table], 0.02)
    for _ in range(300):
        optimizer.zero_grad()
        distillation.accumulate_gradients(compute_logits)
        nn.functional.cross_entropy(table, torch.arange(8)).backward()
        optimizer.step()
    assert distillation.evaluate_held_out(compute_logits)[0].kl == pytest.approx(max_kl, rel=0.25)


def test_held_out_sequences_get_no_gradient_and_control_the_weight():
    teacher = torch.randn(4, 4)
    training, held_out = record_teacher(create_logits_function(teacher), [[0], [1]], [[2], [3]])
    student = nn.Parameter(teacher + 3 * torch.randn(4, 4) * torch.tensor([[0], [1], [0], [0]]))
    distillation = TokenDistillation([training], [held_out], 0.01, batch_size=1)
    for _ in range(20):
        distillation.accumulate_gradients(create_logits_function(student))
    assert not student.grad[1].any()
    assert distillation.weight > 2
