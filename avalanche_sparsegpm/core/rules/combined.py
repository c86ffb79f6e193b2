"""Composition of several rules on the same layers."""

import copy
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..constraints.adapter_constraints import AdapterMatrices
from ..constraints.base import Constraint, ConstraintChain
from ..curvature.capture import Capture
from ..curvature.context import Context, State
from ..layers import Layer, LayerMatrix
from .base import Rule
from .hard import Hard

_MULTIPLE_EXACT_RULES_MESSAGE = (
    "Only one of the combined rules may have a protected subspace, as Hard and Scaled do: "
    "the second projection would violate the constraint of the first."
)


class Combined(Rule):
    """Applies several rules to each step, as in `Combined(Hard(0.5), Kronecker(1))`.

    Each rule's invariant holds. The rule with a protected subspace, if any, is applied last.

    Args:
        *rules: Two or more rules.

    Raises:
        ValueError: There are fewer than two rules, or more than one has a protected subspace.
    """

    stored_fields = {"rules": "rules"}

    def __init__(self, *rules: Rule) -> None:
        if len(rules) < 2 or not all(isinstance(rule, Rule) for rule in rules):
            raise ValueError(f"Combined takes two or more rule objects, not {rules!r}.")
        if sum(isinstance(rule, Hard) for rule in rules) > 1:
            raise ValueError(_MULTIPLE_EXACT_RULES_MESSAGE)
        self.rules = rules
        self.max_width, self.supports_norm_scales = (
            min(rule.max_width for rule in rules),
            all(rule.supports_norm_scales for rule in rules),
        )

    def get_tolerance(self, weight_name: str, experience_count: int) -> float:
        return min(rule.get_tolerance(weight_name, experience_count) for rule in self.rules)

    def count_state_elements(self, layer: Layer, output_count: int, max_rank: int | None) -> int:
        return sum(rule.count_state_elements(layer, output_count, max_rank) for rule in self.rules)

    def _split_state(self, state: State) -> list[tuple[Rule, State]]:
        """Pairs each rule with its entries of `state`, whose keys are prefixed with the rule's index."""
        rule_states: list[tuple[Rule, State]] = [(rule, {}) for rule in self.rules]
        for key, value in state.items():
            rule_index, _, rule_key = key.partition(".")
            rule_states[int(rule_index)][1][rule_key] = value
        return rule_states

    def _select_rule_states(self, rule_index: int, states: Sequence[State]) -> list[State]:
        return [self._split_state(state)[rule_index][1] for state in states]

    def scale_penalty(self, factor: float) -> "Combined":
        scaled = copy.copy(self)
        scaled.rules = tuple(rule.scale_penalty(factor) for rule in self.rules)
        return scaled

    def get_stored_name(self) -> str:
        return f"Combined({', '.join(rule.get_stored_name() for rule in self.rules)})"

    def validate_layers(self, layers: Sequence[Layer], tensors: Mapping[str, Tensor]) -> None:
        for rule in self.rules:
            rule.validate_layers(layers, tensors)

    def validate_state(self, state: State, layer: Layer) -> None:
        for rule, rule_state in self._split_state(state):
            rule.validate_state(rule_state, layer)

    def learn(
        self, states: Mapping[str, list[State]], contexts: Sequence[Context], capture: Capture
    ) -> dict[str, list[State]]:
        new_states: dict[str, list[State]] = {
            context.layer.weight: [{} for _ in range(context.layer.blocks)] for context in contexts
        }
        with capture.cache_covariances():
            for rule_index, rule in enumerate(self.rules):
                old_states = {name: self._select_rule_states(rule_index, blocks) for name, blocks in states.items()}
                for name, blocks in rule.learn(old_states, contexts, capture).items():
                    for joint_state, rule_state in zip(new_states[name], blocks, strict=True):
                        joint_state.update({f"{rule_index}.{key}": value for key, value in rule_state.items()})
        return new_states

    def constrain(self, matrix: LayerMatrix, states: list[State], optimizer: Optimizer) -> Constraint:
        constraints = [
            rule.constrain(matrix, self._select_rule_states(rule_index, states), optimizer)
            for rule_index, rule in enumerate(self.rules)
        ]
        if sum(constraint.has_protected_subspace for constraint in constraints) > 1:
            raise ValueError(_MULTIPLE_EXACT_RULES_MESSAGE)
        return ConstraintChain(constraints)

    def constrain_adapter(self, adapter: AdapterMatrices, states: list[State]) -> tuple[Constraint, Constraint]:
        # A spectral filter may reproject the down-projection. `Hard` runs last, and its result is the shared reference.
        order = sorted(enumerate(self.rules), key=lambda item: isinstance(item[1], Hard))
        down_constraints, up_constraints = zip(
            *(
                rule.constrain_adapter(adapter, self._select_rule_states(rule_index, states))
                for rule_index, rule in order
            ),
            strict=True,
        )
        for constraint in down_constraints[:-1]:
            constraint.reference_weights.copy_(down_constraints[-1].reference_weights)
            constraint.accept_stage_output()
        return ConstraintChain(down_constraints), ConstraintChain(up_constraints)

    def inherit_state(self, state: State, output_count: int, scale: float) -> State | None:
        joint_state = {}
        for rule_index, (rule, rule_state) in enumerate(self._split_state(state)):
            if (inherited := rule.inherit_state(rule_state, output_count, scale)) is None:
                return None
            joint_state.update({f"{rule_index}.{key}": value for key, value in inherited.items()})
        return joint_state

    def get_protected_basis(self, state: State) -> Tensor | None:
        bases = [
            basis
            for rule, rule_state in self._split_state(state)
            if (basis := rule.get_protected_basis(rule_state)) is not None
        ]
        return max(bases, key=lambda basis: basis.shape[1], default=None)

    def summary(self, state: State) -> dict[str, float]:
        """Returns the metrics of all rules. For a duplicate name, the earlier rule takes precedence."""
        rule_metrics = [rule.summary(metrics) for rule, metrics in reversed(self._split_state(state))]
        return {name: value for metrics in rule_metrics for name, value in metrics.items()}
