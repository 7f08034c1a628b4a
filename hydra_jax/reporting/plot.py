"""The loss plot."""

import io
import warnings

import numpy as np
from numpy.typing import NDArray

from hydra_jax.reporting.metrics import Columns

MOST_POINTS = 2000


class Curves:
    """The training and the validation loss of a run of `steps`. In a long run, neighbouring steps are averaged."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._sums = np.zeros((2, 3, MOST_POINTS))  # Per curve and point: the count, and sums of steps and of losses.

    def add(self, block: Columns) -> None:
        for sums, key in zip(self._sums, ("loss", "val_loss"), strict=True):
            drawn = np.isfinite(block[key]) & (block["step"] >= 1) & (block["step"] <= self._steps)
            step, value = block["step"][drawn], block[key][drawn]
            points = ((step - 1) * MOST_POINTS // self._steps).astype(int)
            sums += [np.bincount(points, weights, MOST_POINTS) for weights in (None, step, value)]

    def points(self) -> list[NDArray[np.float64]]:
        """Each curve's steps and values."""
        return [sums[1:, sums[0] > 0] / sums[0, sums[0] > 0] for sums in self._sums]


def loss_plot(curves: Curves, final_bpb: float, title: str) -> bytes:
    """A PNG of the training and validation loss. It uses no pyplot, so it needs no screen and sets no global state."""
    from matplotlib.figure import Figure  # It is slow to import, and a run needs it only at its end.

    training, validation = curves.points()
    title = "".join(letter if letter.isprintable() else "?" for letter in title)
    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="step", ylabel="loss (nats per token)")
    axes.title.set_parse_math(False)
    axes.plot(*training, linewidth=1.2, label="training")
    axes.plot(*validation, "o--", label=f"validation (ends at {final_bpb:.3f} bits per byte)")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    image = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The font may lack a letter of the title.
        figure.savefig(image, format="png")
    return image.getvalue()
