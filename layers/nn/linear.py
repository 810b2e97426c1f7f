"""Dense layers, and tables of vectors."""

from typing import Any

import cudnnwrap as cw
from layers.init import normal_weights, uniform_weights
from layers.nn.layer import Layer


class Linear(Layer):
    """`x @ weight.T + bias` on the last axis. The weight is (out_features, in_features)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = cw.arguments.integer(in_features, "in_features", least=1)
        self.out_features = cw.arguments.integer(out_features, "out_features", least=1)
        self.weight = uniform_weights((out_features, in_features), in_features)
        self.bias = uniform_weights((out_features,), in_features) if bias else None

    def forward(self, x: Any) -> cw.Tensor:
        return cw.linear(x, self.weight, self.bias)

    def settings(self) -> str:
        return f"{self.in_features}, {self.out_features}"


class Embedding(Layer):
    """A table of vectors. The row `padding_idx` starts as zeros, and gets no gradient."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        self.num_embeddings = rows = cw.arguments.integer(num_embeddings, "num_embeddings", 1)
        self.embedding_dim = cw.arguments.integer(embedding_dim, "embedding_dim", least=1)
        self.weight, self.padding_idx = normal_weights((rows, embedding_dim)), padding_idx
        if padding_idx is not None:
            self.weight[cw.arguments.integer(padding_idx, "padding_idx", -rows, rows)] = 0

    def forward(self, x: Any) -> cw.Tensor:
        return cw.embedding(x, self.weight, self.padding_idx)

    def settings(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
