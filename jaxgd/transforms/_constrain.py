"""`constrain`: a constraint, a penalty and general constraints around any optax optimizer.

Projecting after each Adam step converges to the wrong point, because Adam's preconditioner rotates the component of
the gradient that the constraint should cancel. The state therefore holds an estimate n of that component: the set's
normal vector plus the penalty's subgradient. The optimizer receives gradient + n, which is zero exactly at an optimum:

    z = x + update + τ·n,    x⁺ = prox_τ(z),    n⁺ = (z − x⁺) / τ.

The gain τ = ‖update‖ / ‖gradient + n‖ is measured, so no scale is assumed. For SGD the iteration is exactly projected
(or proximal) gradient descent. `_step.py` implements it, and `_multipliers.py` handles the general constraints.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgd._backend import promotion
from jaxgd._problem.path_patterns import resolve_constraint, resolve_penalty
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.transforms import _inner
from jaxgd.transforms._base_iterates import BaseIterates
from jaxgd.transforms._batching import StepTask
from jaxgd.transforms._constraint_system import TransformConstraints
from jaxgd.transforms._groups import ParameterGroup, find_groups
from jaxgd.transforms._multipliers import Controller, MultiplierState, record_step
from jaxgd.transforms._paths import get_stored_names, select_trainable
from jaxgd.transforms._step import NormalInputs, project_update


class ConstrainState(NamedTuple):
    """The state of `constrain`.

    Attributes:
        inner_state: The state of the wrapped optimizer.
        normals: The estimate of the set's normal vector plus the penalty's subgradient, keyed by parameter path.

    Examples:
        >>> import jax.numpy as jnp, optax, jaxgd
        >>> tx = jaxgd.constrain(optax.sgd(0.1), penalty=jaxgd.penalties.L1(2))
        >>> print(tx.init({"w": jnp.ones(2)}).normals["params.w"])
        [2. 2.]
    """

    inner_state: optax.OptState
    normals: dict[str, Array]


class ConditionedState(NamedTuple):
    """The state of `constrain` with general constraints (`subject_to`).

    Attributes:
        inner_state: The state of the wrapped optimizer.
        normals: As in `ConstrainState`.
        multipliers: The Lagrange multipliers, with the structure of `subject_to`.
        violations: With the same structure, the distance from each set to the mean of its map over about the last
            eighth of the steps.
        controller: The running statistics that determine the step sizes of the multipliers.

    Examples:
        >>> import jax.numpy as jnp, optax, jaxgd
        >>> tx = jaxgd.constrain(optax.sgd(0.1), subject_to={"budget": jaxgd.sets.AtMost(1).of(jnp.sum)})
        >>> print(tx.init(jnp.zeros(2)).multipliers["budget"])
        0.0
    """

    inner_state: optax.OptState
    normals: dict[str, Array]
    multipliers: Tree
    violations: Tree
    controller: Controller


def is_optimizer(value: object) -> bool:
    return isinstance(value, optax.GradientTransformation | optax.MultiSteps)


def constrain(
    optimizer: optax.GradientTransformation, constraint: Tree = None, *, penalty: Tree = None, subject_to: Tree = None
) -> optax.GradientTransformationExtraArgs:
    """Keeps the parameters in `constraint`, and adds `penalty` to the loss, for any optax optimizer.

    The updates must be applied unchanged, so this transformation comes last in a chain.

    Args:
        optimizer: Any optax optimizer without a line search.
        constraint: One set for all parameters together, a pytree prefix of sets, or a dict from path patterns such as
            `"*/kernel"` to sets. It holds after every step. Other parameters get the optimizer's updates unchanged.
        penalty: Penalties, assigned to parameters in the same way.
        subject_to: A general constraint `S.of(map, *args)`, or a pytree of them. It holds at convergence, for the
            mean of the map over batches. `update(..., batch=batch)` calls `map(params, batch, *args)`; without `batch`,
            it calls `map(params, *args)`. The bound must have the shape of the map's output. The state gains
            `multipliers` and `violations`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the set of a general constraint is not convex. From `init`, if a pattern matches no parameter,
            a set is empty or the optimizer has a line search. From `update`, if `params` is missing, or a map's output
            and its bound differ in shape.

    Examples:
        >>> import jax.numpy as jnp, optax, jaxgd
        >>> tx = jaxgd.constrain(optax.sgd(1.0), {"w": jaxgd.sets.Simplex()})
        >>> params = {"w": jnp.array([0.5, 0.5]), "b": jnp.array(0.0)}
        >>> grads = {"w": jnp.array([0.5, 0.0]), "b": jnp.array(3.0)}
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> print(*optax.apply_updates(params, updates).values())
        -3.0 [0.25 0.75]
    """
    if not is_optimizer(optimizer):
        raise TypeError(f"optimizer must be an optax optimizer, such as optax.adam(1e-3), not {optimizer!r}.")
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    inner = optax.with_extra_args_support(optimizer)
    general_constraints = TransformConstraints(subject_to)

    def group_parameters(params: Tree) -> list[ParameterGroup]:
        params = tree.map(jnp.asarray, params)
        return find_groups(resolve_penalty(penalty, params), resolve_constraint(constraint, params), params)

    @promotion.with_standard_rules
    @jax.transfer_guard("allow")
    def init(params: Tree) -> ConstrainState | ConditionedState:
        inner_state = inner.init(params)
        fast_params = params.fast if isinstance(params, optax.LookaheadParams) else params
        groups = group_parameters(fast_params)
        if groups or not general_constraints.is_empty:
            _inner.reject_line_search(inner_state)
        # A diagonal preconditioner preserves the normal cone of a box, so most optimizers need no normal for one.
        has_boxes = any(group.is_box for group in groups)
        include_boxes = has_boxes and _inner.needs_box_normals(inner, inner_state, params, fast_params)
        normals = _initialize_normals(groups, get_stored_names(fast_params), include_boxes)
        multiplier_state = None if general_constraints.is_empty else general_constraints.create_state(fast_params)
        return _build_state(inner_state, normals, multiplier_state)

    @promotion.with_standard_rules
    @jax.transfer_guard("allow")
    def update(
        gradients: Tree, state: ConstrainState | ConditionedState, params: Tree = None, **extra: Any
    ) -> tuple[Tree, ConstrainState | ConditionedState]:
        if params is None:
            raise ValueError("constrain needs the parameters, but params is None. Call update(grads, state, params).")
        is_lookahead = isinstance(params, optax.LookaheadParams)
        fast_params = params.fast if is_lookahead else params
        trainable = select_trainable(fast_params, gradients)
        names = get_stored_names(trainable)
        groups = group_parameters(trainable)

        # The inner optimizer receives gradient + normal + Jᵀλ.
        gradient_terms = [state.normals]
        multiplier_state = None
        if not general_constraints.is_empty:
            constraint_gradient, multiplier_state = general_constraints.update_multipliers(
                _get_multiplier_state(state), fast_params, gradients, extra.get("batch")
            )
            gradient_terms.append(dict(zip(names, tree.leaves(constraint_gradient), strict=True)))
            if _inner.find_substates(state.inner_state, optax.contrib.SAMState):
                extra.pop("batch", None)  # SAM rejects unknown keyword arguments
        directions, structure = jax.tree.flatten(_add_terms(gradients, names, gradient_terms))
        grad_fn = extra.get("grad_fn")
        if grad_fn is not None:  # SAM evaluates further gradients through it
            extra["grad_fn"] = lambda *arguments: _add_terms(grad_fn(*arguments), names, gradient_terms)
        proposed, inner_state = inner.update(structure.unflatten(directions), state.inner_state, params, **extra)
        update_leaves = structure.flatten_up_to(proposed.fast if is_lookahead else proposed)
        if multiplier_state is not None:
            direction_norm = tree.norm(tree.cast_to_working_dtype(directions))
            step_norm = tree.norm(tree.cast_to_working_dtype(update_leaves))
            multiplier_state = record_step(multiplier_state, direction_norm, step_norm)

        def init_inner_state(params: Tree) -> optax.OptState:
            return inner.init(optax.LookaheadParams.init_synced(params) if is_lookahead else params)

        # The constrained step replaces the proposed update of each group.
        base_iterates = BaseIterates(state.inner_state, inner_state, trainable, init_inner_state)
        time_constant = _inner.get_normal_time_constant(inner_state)
        normal_leaves = [state.normals.get(name) for name in names]
        tasks = [_make_task(group, update_leaves, directions, normal_leaves, time_constant) for group in groups]
        outputs = base_iterates.run_tasks([names[group.leaf_slice] for group in groups], tasks)
        normals = dict(state.normals)
        for group, (group_update, group_normal) in zip(groups, outputs, strict=True):
            update_leaves[group.leaf_slice] = tree.leaves(group_update)
            if group_normal is not None:
                normals |= dict(zip(names[group.leaf_slice], tree.leaves(group_normal), strict=True))

        updates = structure.unflatten(update_leaves)
        if is_lookahead:
            slow_params = select_trainable(params.slow, gradients)
            slow_updates = _constrain_slow_updates(groups, inner_state, slow_params, proposed.slow, update_leaves)
            updates = optax.LookaheadParams(fast=updates, slow=slow_updates)
        return updates, _build_state(base_iterates.write_to_state(inner_state), normals, multiplier_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _build_state(
    inner_state: optax.OptState, normals: dict[str, Array], multiplier_state: MultiplierState | None
) -> ConstrainState | ConditionedState:
    if multiplier_state is None:
        return ConstrainState(inner_state=inner_state, normals=normals)
    return ConditionedState(inner_state=inner_state, normals=normals, **multiplier_state._asdict())


def _get_multiplier_state(state: ConstrainState | ConditionedState) -> MultiplierState:
    if not isinstance(state, ConditionedState):
        raise ValueError(
            "state has no multipliers for subject_to. Convert it with transforms.upgrade_state(state, tx.init(params))."
        )
    return MultiplierState(multipliers=state.multipliers, violations=state.violations, controller=state.controller)


def _initialize_normals(groups: list[ParameterGroup], names: list[str], include_boxes: bool) -> dict[str, Array]:
    """Returns the penalty's subgradient, by stored name, for each group that needs a normal."""
    normals: dict[str, Array] = {}
    for group in groups:
        group.constraint(group.x)  # raises if the set is empty or does not match the shape of x
        if include_boxes or not group.is_box:
            x = tree.cast_to_working_dtype(group.x)
            subgradient = tree.map(lambda x, g: jnp.zeros_like(x) + g.conj(), x, jax.grad(group.penalty)(x))
            normals |= dict(zip(names[group.leaf_slice], tree.leaves(subgradient), strict=True))
    return normals


def _add_terms(gradients: Tree, names: list[str], gradient_terms: list[dict[str, Array]]) -> Tree:
    """Adds to each leaf of `gradients` the terms stored under its name, and preserves the leaf's dtype."""

    def add_to_leaf(name: str, gradient: Array) -> Array:
        terms = [terms_by_name[name] for terms_by_name in gradient_terms if name in terms_by_name]
        if not terms:
            return gradient
        return sum(terms, jnp.asarray(gradient, terms[0].dtype)).astype(jnp.result_type(gradient))

    leaves, structure = jax.tree.flatten(gradients)
    return structure.unflatten([add_to_leaf(name, leaf) for name, leaf in zip(names, leaves, strict=True)])


def _make_task(
    group: ParameterGroup,
    updates: list[Array],
    directions: list[Array],
    normals: list[Array | None],
    time_constant: float,
) -> StepTask:
    """Builds the task of `group` from lists that have an item for every parameter."""
    normal_inputs = None
    if not group.is_box or normals[group.first_leaf_index] is not None:
        normal_inputs = NormalInputs(
            direction=group.select_subtree(directions),
            normal=group.select_subtree(normals),
            time_constant=time_constant,
        )
    return StepTask(
        operator=group.make_operator(), x=group.x, update=group.select_subtree(updates), normal_inputs=normal_inputs
    )


def _constrain_slow_updates(
    groups: list[ParameterGroup],
    inner_state: optax.OptState,
    slow_params: Tree,
    proposed_updates: Tree,
    fast_updates: list[Array],
) -> Tree:
    """Returns Lookahead's slow updates: at a synchronisation step, they reach the constrained fast parameters."""
    is_sync_step = _inner.find_substates(inner_state, optax.LookaheadState)[0].steps_since_sync == 0
    updates, structure = jax.tree.flatten(proposed_updates)
    for group in groups:
        slow_x = group.select_subtree(tree.leaves(slow_params))
        offset = tree.subtract(*tree.cast_to_working_dtype((group.x, slow_x)))
        sync_update = tree.add(offset, group.select_subtree(fast_updates))
        update = tree.where(is_sync_step, sync_update, tree.map(jnp.zeros_like, sync_update))
        updates[group.leaf_slice] = tree.leaves(project_update(group.make_operator().constraint, slow_x, update))
    return structure.unflatten(updates)
