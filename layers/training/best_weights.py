"""The copy of a network's state that `KeepBest` keeps, and a checkpoint holds."""

from collections.abc import Mapping

import cudnnwrap as cw
from layers.nn.layer import Layer
from layers.state import Stateful
from layers.trainers.settings import state_variable

BEST_EPOCH = "KeepBest.epoch"
"""The one name in its state that is not one of the network's. It is 0 while there is no copy."""


class BestWeights(Stateful):
    def __init__(self, net: Layer) -> None:
        self._net, variables = net, net.variables()
        copies = {x: state_variable(x.handler, x, x.dtype) for x in set(variables.values())}
        self._copies = {name: copies[x] for name, x in variables.items()}
        self.epoch = state_variable(next(iter(copies)).handler, 0, cw.DataType.INT64)

    def variables(self) -> Mapping[str, cw.Variable]:
        return {**self._copies, BEST_EPOCH: self.epoch}

    def copy_from_network(self, epoch: int) -> None:
        for name, variable in self._net.variables().items():
            self._copies[name].assign(variable)
        self.epoch.assign(epoch)

    def copy_to_network(self) -> None:
        self._net.load_state_dict(self._copies)
