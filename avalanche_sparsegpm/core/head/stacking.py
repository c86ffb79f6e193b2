"""Combining the solved and the trained head by their cross-entropy on held-out features."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

from ..objective import Objective
from .feature_extraction import Features
from .solvers import Solution, center_logits, solve_classifier
from .sufficient_statistics import SufficientStatistics

_HOLDOUT_INTERVAL = 4
_MAX_LOGIT_COUNT = 2**22  # of each source of validation rows
_MAX_LBFGS_ITERATION_COUNT = 60
_UNSEEN_CLASS_MARGIN = 20.0


class HeadProblem(NamedTuple):
    """The inputs of one fit. Heads have shape (width, classes).

    Attributes:
        old: The statistics of earlier experiences, in the current features.
        reference: Features of the mixture's samples, which represent `reference_weight` of the old data.
        kept: The head whose columns are kept for classes without labels.
        uses_trained_head: Whether the trained head takes part in the combination.
        is_pretrained: The trained head's columns are also valid for classes without statistics.
    """

    old: SufficientStatistics
    new: Features
    reference: Features | None
    reference_weight: float
    trained: Tensor
    kept: Tensor
    objective: Objective
    feature_count: int
    epsilon: float
    discriminant: bool
    uses_trained_head: bool
    is_pretrained: bool


def fit_head(problem: HeadProblem, statistics: SufficientStatistics) -> tuple[Tensor, dict[str, float]]:
    """Returns the head for `statistics`, which include `problem.new`, and metrics to log."""
    is_kept = (statistics.labelled_counts == 0) & statistics.has_unlabelled_classes
    is_solved = (statistics.class_counts > 0) & ~is_kept
    if not is_solved.any():
        return problem.kept if is_kept.any() else problem.trained, {}
    is_fine_tuned = problem.is_pretrained and problem.new.previous is not None and not is_kept.any()
    if is_fine_tuned and statistics.effective_sample_count < len(statistics.gram):
        return problem.trained, {"trained_share": 1.0}  # with fewer samples than features, the fit is underdetermined
    stack = _HeadStack(problem, is_solved, is_kept)
    is_held_out = torch.zeros_like(problem.new.labels, dtype=torch.bool)
    is_held_out[problem.new.labels.argsort(stable=True)[_HOLDOUT_INTERVAL - 1 :: _HOLDOUT_INTERVAL]] = True
    fitted_rows = SufficientStatistics.from_features(problem.new.select_rows(~is_held_out), len(is_kept))
    validation = _collect_validation_rows(problem, problem.new.select_rows(is_held_out), is_solved | is_kept)
    solution = stack.solve_head(statistics)
    # With the same ridge, both solutions have logits of one scale, so that the coefficients carry over.
    holdout_solution = stack.solve_head(problem.old.add_statistics(fitted_rows), solution.ridge)
    return stack.combine_heads(solution, holdout_solution, validation)


def _collect_validation_rows(problem: HeadProblem, held_out: Features, is_known: Tensor) -> Features:
    """Held-out new rows and stand-ins for the old data, weighted by the sample counts that they represent."""
    old_count, max_row_count = float(problem.old.class_counts.sum()), _MAX_LOGIT_COUNT // len(is_known)
    held_out = held_out.select_rows(torch.arange(0, len(held_out.labels), len(held_out.labels) // max_row_count + 1))
    sources, reference_count = [(held_out, float(problem.new.weights.sum()))], 0.0
    if old_count and (reference := problem.reference) is not None:
        is_usable = (reference.labels >= 0) & is_known[reference.labels]
        reference_count = old_count * problem.reference_weight * float(is_usable.float().mean())
        sources.append((reference.select_rows(is_usable.nonzero().flatten()[:max_row_count]), reference_count))
    if old_count:
        row_count = max(len(held_out.labels), 20 * int(problem.old.class_counts.count_nonzero()), 256)
        simulated = problem.old.draw_features(min(row_count, max_row_count), torch.Generator().manual_seed(0))
        sources.append((simulated, old_count - reference_count))
    rows, labels = (torch.cat([source[field] for source, _ in sources]) for field in (0, 2))  # type: ignore[misc]
    weights = torch.cat([source.weights * count / source.weights.sum() for source, count in sources])
    return Features(rows, None, labels, weights * problem.objective.get_class_weights(problem.trained)[labels])


class _HeadStack:
    """The solved columns are a weighted sum of candidate heads, plus a bias for each class.

    Kept classes count as one, whose logit is the log-sum-exp of theirs. They still decide among themselves.
    """

    def __init__(self, problem: HeadProblem, is_solved: Tensor, is_kept: Tensor) -> None:
        self._problem, self._is_solved, self._is_kept = problem, is_solved, is_kept
        self._has_kept_classes = bool(is_kept.any())

    def solve_head(self, statistics: SufficientStatistics, ridge: float | None = None) -> Solution:
        def select_columns(tensor: Tensor) -> Tensor:
            pooled = [tensor[..., self._is_kept].sum(-1, keepdim=True)] if self._has_kept_classes else []
            return torch.cat([tensor[..., self._is_solved], *pooled], dim=-1)

        problem = self._problem
        statistics = statistics._replace(
            class_sums=select_columns(statistics.class_sums), class_counts=select_columns(statistics.class_counts)
        )
        discriminant = problem.discriminant or self._has_kept_classes
        solution = solve_classifier(statistics, problem.feature_count, problem.epsilon, discriminant, ridge)
        logits = solution.logits[:, :-1] - solution.logits[:, -1:] if self._has_kept_classes else solution.logits
        log_weights = problem.objective.get_class_weights(problem.trained)[self._is_solved].log()
        return solution._replace(logits=logits + solution.constant[:, None] * (log_weights - log_weights.mean()))

    def combine_heads(
        self, solution: Solution, holdout_solution: Solution, validation: Features
    ) -> tuple[Tensor, dict[str, float]]:
        problem, rows = self._problem, validation.current
        trained, kept_logits = problem.trained[:, self._is_solved], rows[:, :0]
        others = [trained if self._has_kept_classes else center_logits(trained)] * problem.uses_trained_head
        prior = [0.0, 1.0] if problem.is_pretrained and not self._has_kept_classes else [1.0, 0.0][: 1 + len(others)]
        if self._has_kept_classes:
            kept_logits = (rows @ problem.kept[:, self._is_kept]).logsumexp(1, keepdim=True)
            others.append(_regress_values(rows, kept_logits).expand_as(trained))
            prior.append(1.0)
        columns = torch.where(self._is_kept, self._is_solved.sum(), self._is_solved.cumsum(0) - 1)
        candidates = rows @ torch.stack([holdout_solution.logits, *others])
        labels, weights = columns[validation.labels], validation.weights
        coefficients, biases = _minimize_cross_entropy(candidates, kept_logits, labels, weights, rows.new_tensor(prior))
        if self._has_kept_classes and len(rows):
            logits = torch.cat([torch.tensordot(coefficients, candidates, 1) + biases, kept_logits], dim=1)
            # No linear head can follow the log-sum-exp of the kept logits. The solved head has to outweigh the
            # remainder, or that would decide between kept and solved classes.
            remainder = (kept_logits - candidates[-1, :, :1]).square().mean().sqrt()
            extra_scale = (remainder - coefficients[0]).clamp(min=0)
            sharpened = logits + extra_scale * F.pad(candidates[0], (0, 1))
            if weights[sharpened.argmax(1) != labels].sum() < weights[logits.argmax(1) != labels].sum():
                coefficients[0] += extra_scale
        heads = coefficients[:, None, None] * torch.stack([solution.logits, *others])
        combined = heads.sum(0) + solution.constant[:, None] * biases
        norms = (rows @ heads).flatten(1).norm(dim=1)
        trained_share = float((norms[1] / norms[:2].sum()).nan_to_num()) if problem.uses_trained_head else 0.0
        metrics = {"ridge": solution.ridge, "logit_scale": float(coefficients[0]), "trained_share": trained_share}
        return self._fill_other_columns(combined, solution.constant, rows), metrics

    def _fill_other_columns(self, combined: Tensor, constant: Tensor, rows: Tensor) -> Tensor:
        problem = self._problem
        if self._has_kept_classes:
            head = problem.kept.clone()
        elif problem.is_pretrained:
            head = problem.trained.clone()
            combined = combined + head[:, self._is_solved].mean(1, keepdim=True)
        else:
            head = -_UNSEEN_CLASS_MARGIN * constant[:, None].expand_as(problem.trained)
        if problem.objective.link == "sigmoid" and not self._has_kept_classes and combined.shape[1] > 1 and len(rows):
            # A softmax leaves the common level free. Under sigmoids, 0 must separate the two highest logits.
            combined = combined - _regress_values(rows, (rows @ combined).topk(2).values.mean(1, keepdim=True))
        head[:, self._is_solved] = combined
        return head


def _regress_values(rows: Tensor, values: Tensor) -> Tensor:
    gram = rows.T @ rows
    gram.diagonal().add_(1e-3 * gram.diagonal().mean() + 1e-300)
    return torch.linalg.solve(gram, rows.T @ values)


def _minimize_cross_entropy(
    candidates: Tensor, fixed_logits: Tensor, labels: Tensor, weights: Tensor, prior: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns a non-negative coefficient per candidate and a bias per class, under unit Gaussian priors.

    Args:
        candidates: Logits of shape (candidates, rows, classes).
        fixed_logits: Of shape (rows, further classes).
    """
    candidate_count, row_count, class_count = candidates.shape
    if not row_count:
        return prior, prior.new_zeros(class_count)
    # In these units, all parameters have a similar curvature.
    units = F.pad(candidates.square().mean((1, 2)).sqrt().clamp(min=1e-6).reciprocal(), (0, class_count), value=1.0)
    units[candidate_count:] = class_count**0.5
    mean, weights = F.pad(prior, (0, class_count)), weights / weights.sum()
    flat_candidates, row_indices = candidates.flatten(1), torch.arange(row_count, device=labels.device)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        values = units.new_tensor(parameters) * units
        logits = (values[:candidate_count] @ flat_candidates).view(row_count, -1) + values[candidate_count:]
        log_probabilities = torch.cat([logits, fixed_logits], dim=1).log_softmax(1)
        residuals = log_probabilities.exp()
        residuals[row_indices, labels] -= 1
        residuals = residuals[:, :class_count] * weights[:, None]
        gradient = torch.cat([flat_candidates @ residuals.flatten(), residuals.sum(0)]) + (values - mean) / row_count
        loss = (values - mean).square().sum() / (2 * row_count) - log_probabilities[row_indices, labels] @ weights
        return float(loss), (units * gradient).cpu().numpy()

    # It starts from logits of at most unit scale. A saturated softmax has no curvature, and L-BFGS stalls on it.
    start = (mean / units).clamp(max=1).cpu().numpy()
    result = minimize(
        compute_loss_and_gradient,
        start,
        method="L-BFGS-B",
        jac=True,
        bounds=[(0, None)] * candidate_count + [(None, None)] * class_count,
        options={"maxiter": _MAX_LBFGS_ITERATION_COUNT, "gtol": 1e-4, "ftol": 1e-5},
    )
    values = units.new_tensor(result.x) * units
    return values[:candidate_count], values[candidate_count:]
