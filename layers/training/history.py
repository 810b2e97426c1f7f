"""History: what `fit` measured."""

import importlib
import os
from dataclasses import dataclass, field
from typing import Any

import cudnnwrap as cw


@dataclass
class History:
    """What `fit` measured, with one entry for each finished epoch.

    Attributes:
        loss: the mean training loss.
        accuracy: the validation accuracy, from 0 to 1. It is empty without a validation set, and
            NaN for the earlier epochs of a resumed run that had none.
        seconds: the time spent on training, without validation and saving.
    """

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the loss and the accuracy by epoch. It needs Matplotlib, from the `plot` extra.

        Args:
            path: a file to save the figure to. Its suffix chooses the format.

        Returns:
            The `matplotlib.figure.Figure`.
        """
        try:
            figures = importlib.import_module("matplotlib.figure")
        except ImportError as error:
            raise cw.StateError("plot needs Matplotlib; install the `plot` extra") from error
        curves = {"training loss": self.loss, "validation accuracy": self.accuracy}
        curves = {name: values for name, values in curves.items() if values}
        figure = figures.Figure(figsize=(4.5 * max(len(curves), 1), 3.2), layout="constrained")
        for number, (name, values) in enumerate(curves.items(), 1):
            axes = figure.add_subplot(1, len(curves), number, xlabel="epoch", title=name)
            axes.plot(range(1, len(values) + 1), values, marker="o")
            axes.locator_params(axis="x", integer=True)
        if path is not None:
            figure.savefig(path)
        return figure
