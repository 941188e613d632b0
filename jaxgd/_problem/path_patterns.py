"""Resolves path patterns, such as `{"*/kernel": S}`, into a pytree prefix of x.

A mapping of sets or penalties holds patterns unless it has the type and the keys of the corresponding node of x.
"""

from collections.abc import Hashable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
from jax.tree_util import KeyPath

from jaxgd._prox.operator import Operator, TreeOperator
from jaxgd._utils import tree
from jaxgd._utils.tree import Tree
from jaxgd.penalties._base import Penalty, PenaltySum, ZeroPenalty, as_penalty
from jaxgd.sets._base import AffineImage, Set, WholeSpace, as_set
from jaxgd.sets._intersection import Intersection

FLAX_VALUE_PATH = (jax.tree_util.GetAttrKey("value"),)  # from a Flax variable to the array that it wraps
_MAX_LISTED_PATHS = 40  # in an error message


class _ParameterNode(NamedTuple):
    path: KeyPath
    name: str  # the string that patterns are matched against
    is_leaf: bool


def format_path(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def resolve_constraint(constraint: Tree, x: Tree) -> Set:
    """Converts any form of the argument `constraint` to a set of points with the structure of `x`."""
    return _resolve_operator(as_set(constraint), x, WholeSpace())


def resolve_penalty(penalty: Tree, x: Tree) -> Penalty:
    """Converts any form of the argument `penalty` to a penalty on points with the structure of `x`."""
    return _resolve_operator(as_penalty(penalty), x, ZeroPenalty())


def _is_operator(node: object) -> bool:
    return isinstance(node, Operator)


def _resolve_operator(op: Any, x: Tree, identity: Operator) -> Any:
    """Returns `op` without patterns. `identity` is the operator for the parts of `x` that no pattern matches."""
    if isinstance(op, TreeOperator):
        parts = _resolve_parts(op.parts, x, identity)
        return parts if _is_operator(parts) else op._replace(parts=parts)
    if isinstance(op, Intersection | PenaltySum | AffineImage):  # their operands apply to all of x
        return tree.map(
            lambda node: _resolve_operator(node, x, identity) if _is_operator(node) else node,
            op,
            is_leaf=lambda node: node is not op and _is_operator(node),
        )
    return op


def _resolve_parts(parts: Tree, x: Tree, identity: Operator) -> Tree:
    if _is_operator(parts):
        return _resolve_operator(parts, x, identity)
    children, structure = tree.flatten_one_level(parts)
    try:
        subtrees = structure.flatten_up_to(x)
    except ValueError:
        # TreeOperator reports any other mismatch when it is applied.
        return _expand_patterns(parts, x, identity) if isinstance(parts, Mapping) else parts
    return structure.unflatten([_resolve_parts(*pair, identity) for pair in zip(children, subtrees, strict=True)])


def _expand_patterns(patterns: Mapping[Hashable, Tree], x: Tree, identity: Operator) -> Tree:
    """Returns the shortest pytree prefix of `x` that has the value of each pattern at the nodes that it matches."""
    pattern_by_path = _match_patterns(patterns, x, identity)
    ancestor_paths = {ancestor for path in pattern_by_path for ancestor in _list_ancestors(path)}

    def build_prefix(node: Tree, path: KeyPath) -> Tree:
        if path in pattern_by_path:
            return _resolve_parts(patterns[pattern_by_path[path]], node, identity)
        if path not in ancestor_paths:
            return identity
        return jax.tree.map_with_path(
            lambda keys, child: build_prefix(child, path + keys), node, is_leaf=tree.make_one_level_predicate()
        )

    return build_prefix(x, ())


def _list_ancestors(path: KeyPath) -> list[KeyPath]:
    return [path[:length] for length in range(len(path))]


def _match_patterns(patterns: Mapping[Hashable, Tree], x: Tree, identity: Operator) -> dict[KeyPath, Hashable]:
    """Returns the pattern that applies to each matched node of `x`. No such node is inside another."""
    nodes = list(_iterate_nodes(x))
    matches = [(path, pattern) for pattern in patterns for path in _find_matching_paths(pattern, nodes)]
    # A pattern whose value was None exempts a node and its descendants from the other patterns.
    exempting_patterns = {pattern for pattern in patterns if type(patterns[pattern]) is type(identity)}
    pattern_by_path: dict[KeyPath, Hashable] = {}
    # The sort puts a node after its ancestors, and an exemption before the other matches of its node.
    for path, pattern in sorted(matches, key=lambda match: (len(match[0]), match[1] not in exempting_patterns)):
        matched_path = next((prefix for prefix in (*_list_ancestors(path), path) if prefix in pattern_by_path), None)
        if matched_path is None:
            pattern_by_path[path] = pattern
        elif pattern_by_path[matched_path] not in {pattern, *exempting_patterns}:
            raise ValueError(
                f"Both {pattern_by_path[matched_path]!r} and {pattern!r} match {format_path(path)}. Use one pattern "
                "for it; `S & T` imposes both sets, and `h + k` both penalties."
            )
    return pattern_by_path


def _find_matching_paths(pattern: Hashable, nodes: list[_ParameterNode]) -> list[KeyPath]:
    """Returns the paths of the leaves that `pattern` matches or, if there is none, of the subtrees that it matches."""
    matches = [node for node in nodes if fnmatchcase(node.name, str(pattern))]
    if matches:
        leaf_matches = [node for node in matches if node.is_leaf]
        return [node.path for node in leaf_matches or matches]
    names = [node.name for node in nodes if node.is_leaf]
    if not names:
        raise ValueError(f"The pattern {pattern!r} matches no parameter, because the parameters are a single array.")
    omitted = f", and {len(names) - _MAX_LISTED_PATHS} more" if len(names) > _MAX_LISTED_PATHS else ""
    raise ValueError(
        f"The pattern {pattern!r} matches no parameter. The paths are: {', '.join(names[:_MAX_LISTED_PATHS])}{omitted}."
    )


def _iterate_nodes(x: Tree, path: KeyPath = ()) -> Iterator[_ParameterNode]:
    """Yields every node below the root, in depth-first order."""
    children = jax.tree.leaves_with_path(x, is_leaf=tree.make_one_level_predicate())
    # Flax wraps each array in a variable, which patterns omit. Any other field named `value` is an ordinary parameter.
    is_flax_type = any(cls.__module__.startswith("flax.") for cls in type(x).__mro__)
    is_flax_variable = bool(path) and is_flax_type and [keys for keys, _ in children] == [FLAX_VALUE_PATH]
    for keys, child in children:
        if keys:
            name = format_path(path if is_flax_variable else path + keys)
            yield _ParameterNode(path=path + keys, name=name, is_leaf=jax.tree_util.all_leaves([child]))
            yield from _iterate_nodes(child, path + keys)
