"""The names under which records and classes appear in a stored state and in its checksum.

They are part of the stored format. When a field or a class is renamed, change the left-hand side here, and never the
right-hand side.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

# For each NamedTuple, the stored key of each field that is stored.
FIELD_KEYS = {
    "AffineMinorant": {"subgradient": "slope", "linearization_error": "drop", "error_bound": "doubt"},
    "MinorantAverage": {"sums": "sums", "errors": "errors"},
    "DualEstimate": {"multipliers": "multipliers", "slacks": "targets"},
    "Point": {"x": "x", "value": "value", "penalty": "penalty", "gradient": "gradient"},
    "KKTState": {
        "penalty_parameters": "weights",
        "previous_x": "anchor",
        "expected_distance": "length",
        "typical_change": "usual",
        "lower_bound": "bound",
        "multiplier_estimate": "estimate",
        "value": "value",
        "violation": "violation",
        "most_violated_row": "worst",
    },
    "OuterState": {
        "multipliers": "multipliers",
        "previous_residual": "lag",
        "x_norm_limit": "horizon",
        "objective_scale": "scale",
        "inner_tol": "tol",
        "iteration": "rounds",
        "retry_count": "retries",
        "initial_value": "first_value",
        "min_error": "record",
        "min_violation": "min_violation",
        "stall_count": "idle",
    },
    "PDHGProgress": {"iteration": "method", "steps": "steps"},
    "PDHGIterate": {"z": "z", "multipliers": "multipliers", "jacobian_t_multipliers": "pull"},
    "PDHGEstimate": {"x": "x", "dual": "pair", "residual": "residual", "term_magnitudes": "slopes"},
    "PDHGState": {
        "scaling": "scales",
        "primal_weight": "balance",
        "iterate": "now",
        "anchor": "anchor",
        "anchor_x": "anchor_x",
        "steps_since_restart": "age",
        "restart_residual": "first",
        "last_residual": "last",
        "stagnated": "spent",
        "estimate": "estimate",
    },
    "PDHGScaling": {
        "columns": "columns",
        "rows": "rows",
        "curvature": "curvature",
        "has_negative_curvature": "concave",
    },
    "TerminationState": {
        "stall_count": "idle",
        "gradient_jump_count": "jumps",
        "verification_step": "challenge",
        "lowest_value": "lowest",
        "reference_decrease": "record",
        "min_predicted_decrease": "owed",
        "max_lipschitz_estimate": "stiffest",
        "min_curvature_scale": "flattest",
        "is_ill_conditioned": "strained",
        "rounding_error": "noise",
    },
    "FixedStepState": {
        "average": "average",
        "last_point": "last",
        "checked_point": "checked",
        "lowest_value": "lowest",
        "has_moved": "moved",
    },
    "MethodState": {"inner": "method", "steps": "steps", "fixed_step": "trail"},
    "RunState": {
        "x": "x",
        "x0": "center",
        "initial_iterate": "origin",
        "incumbent": "answer",
        "candidate": "held",
        "gap": "gap",
        "initial_value": "first_value",
        "last_value": "last_value",
        "target_value": "bar",
        "steps": "steps",
        "evaluations": "evaluations",
        "incumbent_step": "answer_step",
        "status": "status",
        "tolerance_met": "settled",
    },
    "MinibatchState": {
        "inner": "descent",
        "average": "mean",
        "loss_sum": "paid",
        "x0": "center",
        "key_data": "key",
        "epoch": "epoch",
        "step_in_epoch": "position",
        "averaged_count": "averaged",
        "checksum": "signature",
        "strict_checksum": "signature.v2",
    },
    "OnlineState": {"iteration": "descent", "x0": "center", "loss_sums": "paid", "minorants": "planes"},
    "StochasticState": {
        "x": "x",
        "initial_iterate": "origin",
        "method_state": "method",
        "steps": "steps",
        "multiplier_state": "duals",
    },
    "AdaptiveGDState": {"gradient_scale": "unit", "gradient_square_sum": "squares", "max_distance_squared": "reach"},
    "BundleState": {
        "model": "planes",
        "step_size": "step",
        "min_step_size": "least_step",
        "predicted_decrease": "predicted",
        "is_step_size_limited": "confined",
        "streak": "streak",
    },
    "CuttingPlaneModel": {
        "subgradients": "slopes",
        "rows": "rows",
        "linearization_errors": "drops",
        "row_norms": "norms",
        "subgradient_norms": "lengths",
        "last_used": "last_used",
        "qp": "weights",
        "gradient_scale": "unit",
        "preconditioner": "metric",
    },
    "BundleQPState": {
        "weights": "values",
        "is_active": "active",
        "must_leave": "stale",
        "basis": "basis",
        "coefficients": "mixes",
        "is_basis_row_used": "used",
    },
    "LowRankPreconditioner": {"diagonal": "units", "axes": "axes", "axis_scales": "stretches"},
    "NewtonDirection": {
        "directional_derivative": "slope",
        "ridge_term": "ridged",
        "predicted_decrease": "promise",
        "product_count": "products",
    },
    "NewtonState": {
        "preconditioner": "metric",
        "gradient_magnitudes": "slopes",
        "full_step_x": "target",
        "trust_radius": "reach",
        "ridge": "ridge",
        "curvature_scale": "span",
        "step_length": "share",
        "has_negative_curvature": "concave",
        "is_perturbed": "kicked",
        "direction": "aim",
    },
    "LBFGSMemory": {
        "pairs": "pairs",
        "gram": "gram",
        "sequence_numbers": "ages",
        "sigma": "curvature",
        "y_scale": "unit",
    },
    "SecantMethodState": {
        "memory": "memory",
        "reference_value": "reference",
        "damping": "damping",
        "directional_derivative": "slope",
        "perturbation_size": "kick",
    },
    "SVRGState": {"step_size": "size", "backtracking_factor": "caution", "scaling": "units", "has_anchor": "pending"},
    "MultiplierState": {"multipliers": "multipliers", "violations": "violations", "controller": "controller"},
}

# The tag of each private class, in checksums and in the names of stages. A public class has its own name.
CLASS_TAGS = {
    "Assumptions": "Claims",
    "ExampleLoss": "Loss",
    "SparseLinearLoss": "SparseLoss",
    "MeanLoss": "MeanLoss",
    "PaddedRows": "PaddedRows",
    "CompressedRows": "CompressedRows",
    "Dataset": "Table",
    "_SegmentedRows": "_Lines",
    "Matrix": "Matrix",
    "CompositeTerm": "Term",
    "ConstraintSystem": "Conditions",
    "AugmentedObjective": "Augmented",
    "Objective": "Objective",
    "ProxTerm": "Geometry",
    "Groups": "Groups",
    "InnerMap": "Map",
    "Composition": "Composed",
    "BatchConstraints": "Conditions",
    "RestrictedNewton": "RestrictedNewton",
    "WorkingSet": "Choice",
    "RestrictedObjective": "Restricted",
    "TruncatedNewton": "TruncatedNewton",
    "ZeroPenalty": "Zero",
    "PenaltyAlong": "Along",
    "PenaltySum": "Sum",
    "MappedPenalty": "Mapped",
    "ConstrainedPenalty": "Constrained",
    "ScaledPenalty": "Multiple",
    "FunctionalConstraint": "Membership",
    "WholeSpace": "Free",
    "ClosureConvertedSet": "Hoisted",
    "SlicedSet": "Along",
    "AffineImage": "Moved",
    "MatricizedSet": "AsMatrix",
    "SetWithRadius": "Sized",
    "SetWithCenter": "Centered",
    "TargetSets": "Targets",
}


def _is_own_class(cls: type) -> bool:
    """A user's class may have the name of one of jaxgd's."""
    return cls.__module__.startswith("jaxgd.")


def _has_stored_keys(node: Any) -> bool:
    return _is_own_class(type(node)) and type(node).__name__ in FIELD_KEYS


def get_class_tag(cls: type) -> str:
    return CLASS_TAGS.get(cls.__name__, cls.__name__) if _is_own_class(cls) else cls.__name__


def get_stored_fields(record: Any) -> dict[str, Any]:
    """Returns the stored fields of a record in FIELD_KEYS, by key."""
    return {key: getattr(record, field) for field, key in FIELD_KEYS[type(record).__name__].items()}


def replace_stored_fields[Record](record: Record, values: dict[str, Any]) -> Record:
    """Returns `record` with each field replaced whose stored key is in `values`."""
    changes = {field: values[key] for field, key in FIELD_KEYS[type(record).__name__].items() if key in values}
    return record._replace(**changes)  # type: ignore[attr-defined]


def iterate_stored_leaves(state: Any, prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of each leaf of `state`, in the order of `jax.tree.leaves`."""
    if isinstance(state, jax.Array | np.ndarray | np.generic):  # most nodes, for which a traversal would be slow
        yield ".".join(prefix), state
    elif _has_stored_keys(state):
        keys = FIELD_KEYS[type(state).__name__]
        for field, value in zip(state._fields, state, strict=True):
            yield from iterate_stored_leaves(value, (*prefix, keys[field]))
    else:
        for path, node in jax.tree.leaves_with_path(state, is_leaf=_has_stored_keys):
            parts = (*prefix, *(jax.tree_util.keystr((entry,), simple=True) for entry in path))
            if _has_stored_keys(node):
                yield from iterate_stored_leaves(node, parts)
            else:
                yield ".".join(parts), node
