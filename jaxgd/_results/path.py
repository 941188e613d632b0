"""The result of `minimize_path`: a regularisation path."""

import dataclasses
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array

from jaxgd._results.result import Result, Status, get_or_create_axes, register_result_class

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, repr=False)
class Path(Result):
    """A `Result` for each of `weights`, stacked along a leading axis.

    Attributes:
        weights: The penalty weights, in the order given. The other fields are those of `Result`.

    Examples:
        >>> import jaxgd
        >>> path = jaxgd.minimize_path(lambda x: (x - 3) ** 2 / 2, 0.0, penalty=jaxgd.penalties.L1(), weights=[1, 4])
        >>> print(path.weights, path.x.round(3))
        [1. 4.] [2. 0.]
    """

    weights: Array = None

    @property
    def message(self) -> str:
        """A description of each status, with the number of weights that have it. Not for use under `jit`."""
        statuses, counts = np.unique(self.status, return_counts=True)
        pairs = zip(statuses, counts, strict=True)
        return " ".join(f"{count} of {counts.sum()} weights: {Status(status).message}" for status, count in pairs)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plots each coefficient that is nonzero for some weight, with matplotlib, and returns the axes.

        Each line is labelled with its index in x, such as `w[3]` or `b`, for `ax.legend()`. A complex coefficient is
        plotted by its modulus. A dotted line marks each weight that did not converge.
        """
        if np.ndim(self.weights) != 1:
            raise ValueError(f"plot requires one path, but weights has shape {np.shape(self.weights)}.")
        ax = get_or_create_axes(ax)
        weights = np.asarray(self.weights, float)
        order = np.argsort(weights)
        for key_path, leaf in jax.tree.leaves_with_path(self.x):
            coefficients = np.asarray(abs(leaf) if np.iscomplexobj(leaf) else leaf, float)[order]
            name = jax.tree_util.keystr(key_path, simple=True, separator=".") or "x"
            for index in np.argwhere(np.any(coefficients != 0, 0)).tolist():
                label = f"{name}{index}" if index else name
                ax.plot(weights[order], coefficients[:, *index], linewidth=1, label=label)
        for weight in weights[~np.asarray(self.converged)]:
            ax.axvline(weight, color="gray", linestyle=":")
        positive_weights = weights[weights > 0]
        if positive_weights.size == weights.size:
            ax.set_xscale("log")
        elif positive_weights.size:
            ax.set_xscale("symlog", linthresh=positive_weights.min())
        ax.set(xlabel="weight", ylabel="coefficient")
        return ax


register_result_class(Path)
