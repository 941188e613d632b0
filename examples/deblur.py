"""Restores a blurred, noisy image by total variation, with a certified gap. Pass a file name to save a plot."""

import sys

import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxgd
from jaxgd import penalties, sets

SIZE = 128

rows, columns = np.mgrid[:SIZE, :SIZE] / SIZE
image = 0.2 * columns
image[(abs(rows - 0.35) < 0.12) & (abs(columns - 0.5) < 0.3)] = 0.7
image[(rows - 0.7) ** 2 + (columns - 0.4) ** 2 < 0.03] = 1

gaussian = np.exp(-(np.fft.fftfreq(SIZE, 1 / SIZE) ** 2) / 8)
transfer_function = np.fft.rfft2(np.outer(gaussian, gaussian) / gaussian.sum() ** 2)


def apply_blur(x):
    return jnp.fft.irfft2(jnp.fft.rfft2(x) * transfer_function)


def compute_image_gradient(x):
    """Stacks each pixel's two finite differences on the last axis, along which GroupLasso takes the norm."""
    return jnp.stack([jnp.diff(x, axis=0, append=x[-1:]), jnp.diff(x, axis=1, append=x[:, -1:])], -1)


def compute_rms_error(x):
    return np.sqrt(np.mean((x - image) ** 2))


observed = apply_blur(image) + np.random.default_rng(0).normal(0, 0.02, image.shape)
result = jaxgd.minimize(
    lambda x: jnp.sum((apply_blur(x) - observed) ** 2) / 2,
    observed,
    constraint=sets.Box(0, 1),
    penalty=penalties.GroupLasso(0.005).of(compute_image_gradient),
    convex=True,
    max_gap=0.01,
)
print(
    f"value {result.value:.3f}, gap {result.gap:.3f}; "
    f"pixel error {compute_rms_error(observed):.3f} before, {compute_rms_error(result.x):.3f} after"
)

if len(sys.argv) > 1:
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    panels = {"original": image, "observed": observed, "restored": result.x}
    for axes, (title, panel) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.imshow(panel, cmap="gray", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(sys.argv[1])
