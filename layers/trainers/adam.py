"""Adam (Kingma and Ba, 2015)."""

from collections.abc import Iterable, Mapping

import numpy as np

import cudnnwrap as cw
from layers.trainers.trainer import Trainer


class Adam(Trainer):
    def __init__(
        self,
        params: Iterable[cw.Variable],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr)
        self.eps = cw.arguments.number(eps, "eps", least=0)
        self.weight_decay = cw.arguments.number(weight_decay, "weight_decay", least=0)
        self.momentum, self._beta2 = map(self._state, _checked(betas))
        """The first of the betas, as a variable for schedules."""
        self._settings = self._state([self.eps, self.weight_decay])
        self._steps = self._state(np.zeros(len(self.parameters)))
        self._means, self._squares = self._moments(), self._moments()

    @property
    def betas(self) -> tuple[float, float]:
        return float(self.momentum), float(self._beta2)

    @betas.setter
    def betas(self, betas: tuple[float, float]) -> None:
        for variable, beta in zip((self.momentum, self._beta2), _checked(betas)):
            variable.assign(beta)

    def restored(self) -> None:
        self.eps, self.weight_decay = self._settings.numpy().tolist()

    def variables(self) -> Mapping[str, cw.Variable]:
        self._settings.assign(np.array([self.eps, self.weight_decay]))  # kernels have them built in
        return {
            "eps_and_weight_decay": self._settings,
            "lr": self.learning_rate,
            "beta1": self.momentum,
            "beta2": self._beta2,
            "step": self._steps,
            **{f"{position}.exp_avg": mean for position, mean in enumerate(self._means)},
            **{f"{position}.exp_avg_sq": square for position, square in enumerate(self._squares)},
        }

    def _apply(self, gradients: Mapping[int, cw.Tensor]) -> None:
        betas = self.momentum, self._beta2
        stepping = np.array([position in gradients for position in range(len(self.parameters))])
        self._steps.assign(self._steps + (1 if stepping.all() else stepping))
        scales = cw.updates.adam_scales(self._steps, self.learning_rate, *betas)
        for position, gradient in gradients.items():
            cw.update(
                cw.updates.adam,
                [self.parameters[position], self._means[position], self._squares[position]],
                *(gradient, scales[0][position], scales[1][position], *betas),
                eps=self.eps,
                weight_decay=self.weight_decay,
            )


def _checked(betas: tuple[float, float]) -> tuple[float, float]:
    if np.shape(betas) != (2,) or not all(0 <= cw.arguments.number(b, "betas") < 1 for b in betas):
        raise cw.ArgumentError(f"betas must be two numbers from 0 to below 1; got {betas}")
    return betas
