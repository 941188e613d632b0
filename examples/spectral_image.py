"""Fits an emission line in each pixel of a simulated spectral image. Pass a file name to save the parameter maps."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxgd

IMAGE_SIZE = 64
NOISE = 0.15
wavelengths = np.linspace(654, 659, 64)  # in nm


def compute_spectrum(line):
    offsets = (wavelengths - line["centre"]) / line["width"]
    return line["amplitude"] * jnp.exp(-(offsets**2) / 2) + line["background"]


# A rotating disc: it is brightest in the middle, and its line is shifted in opposite directions on its two sides.
rows, columns = np.meshgrid(*2 * [np.linspace(-1, 1, IMAGE_SIZE)], indexing="ij")
radii = np.hypot(rows, columns)
truth = {
    "amplitude": 0.8 + 4 * np.exp(-3 * radii**2),
    "centre": 656.3 + 0.8 * np.tanh(3 * radii) * columns / radii,
    "width": 0.25 + 0.2 * np.exp(-8 * radii**2),
    "background": 0.5 + 0.2 * rows,
}
spectra = jax.vmap(jax.vmap(compute_spectrum))(truth)
spectra += NOISE * np.random.default_rng(0).normal(size=spectra.shape)

bounds = jaxgd.sets.Box(
    lower={"amplitude": 0.0, "centre": 654.0, "width": 0.1, "background": -np.inf},
    upper={"amplitude": np.inf, "centre": 659.0, "width": 2.0, "background": np.inf},
)


def fit_pixel(spectrum):
    smoothed = jnp.convolve(spectrum, jnp.ones(5) / 5, "same")
    start = {
        "amplitude": smoothed.max() - spectrum.mean(),
        "centre": jnp.asarray(wavelengths)[smoothed.argmax()],
        "width": 0.3,
        "background": spectrum.mean(),
    }
    result = jaxgd.least_squares(lambda line: compute_spectrum(line) - spectrum, start, constraint=bounds)
    # The covariance follows the order of the leaves, which for a dict is that of its sorted keys.
    errors = dict(zip(sorted(start), jnp.sqrt(jnp.diag(result.covariance())), strict=True))
    return result.x, errors, result.converged


outputs = jax.jit(jax.vmap(fit_pixel))(spectra.reshape(-1, wavelengths.size))
estimates, errors, converged = jax.tree.map(lambda values: values.reshape(IMAGE_SIZE, IMAGE_SIZE), outputs)
print(f"{converged.sum()} of {converged.size} fits converged")
for name, true_values in truth.items():
    coverage = np.mean(abs(estimates[name] - true_values) < errors[name])
    print(f"{name}: {coverage:.0%} are within one standard error of the truth")

if len(sys.argv) > 1:
    figure = Figure(figsize=(13, 5.5), layout="constrained")
    for (estimate_axes, error_axes), name in zip(figure.subplots(2, len(truth)).T, truth, strict=True):
        figure.colorbar(estimate_axes.imshow(estimates[name], cmap="coolwarm" if name == "centre" else "viridis"))
        figure.colorbar(error_axes.imshow(errors[name], cmap="magma"))
        estimate_axes.set(title=name, xticks=[], yticks=[])
        error_axes.set(title="standard error", xticks=[], yticks=[])
    figure.savefig(sys.argv[1])
