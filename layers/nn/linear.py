"""Dense layers and embeddings."""

import cudnnwrap as cw
from layers.init import normal_weights, uniform_weights
from layers.nn.layer import Layer, TensorLike


class Linear(Layer):
    """A dense layer: `y = x @ weight.T + bias`.

    It maps (..., in_features) to (..., out_features). Weight and bias start uniform within
    `1 / sqrt(in_features)` of zero.

    Args:
        in_features: the size of the input's last axis.
        out_features: the size of the output's last axis.
        bias: whether to add a learned bias.

    Attributes:
        weight: (out_features, in_features).
        bias: (out_features,), or None.

    Example:
        >>> layer = layers.Linear(4, 3)
        >>> layer(cw.ones((2, 4))).shape, layer.weight.shape
        ((2, 3), (3, 4))
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = cw.arguments.integer(in_features, "in_features", least=1)
        self.out_features = cw.arguments.integer(out_features, "out_features", least=1)
        self.weight = uniform_weights((out_features, in_features), in_features)
        self.bias = uniform_weights((out_features,), in_features) if bias else None

    def forward(self, x: TensorLike) -> cw.Tensor:
        return cw.linear(x, self.weight, self.bias)

    def settings(self) -> str:
        return f"{self.in_features}, {self.out_features}"


class Embedding(Layer):
    """A table of learned vectors: `y = weight[x]`.

    It maps integer indices of any shape (...) to (..., embedding_dim). The weight starts standard
    normal.

    Args:
        num_embeddings: the number of rows, which is the size of the vocabulary.
        embedding_dim: the length of each row.
        padding_idx: a row that starts as zeros and gets no gradient. A negative one counts from the
            end.

    Attributes:
        weight: (num_embeddings, embedding_dim).

    Example:
        >>> table = layers.Embedding(10, 3, padding_idx=0)
        >>> table([[4, 0]]).shape, table([0]).tolist()
        ((1, 2, 3), [[0.0, 0.0, 0.0]])
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        rows = cw.arguments.integer(num_embeddings, "num_embeddings", least=1)
        self.num_embeddings = rows
        self.embedding_dim = cw.arguments.integer(embedding_dim, "embedding_dim", least=1)
        self.weight, self.padding_idx = normal_weights((rows, embedding_dim)), padding_idx
        if padding_idx is not None:
            self.weight[cw.arguments.integer(padding_idx, "padding_idx", -rows, rows)] = 0

    def forward(self, x: TensorLike) -> cw.Tensor:
        return cw.embedding(x, self.weight, self.padding_idx)

    def settings(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
