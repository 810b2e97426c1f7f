"""Continuing sequences token by token, with a cache of keys and values."""

from collections.abc import Callable
from functools import partial

import cudnnwrap as cw

Attend = Callable[[cw.Tensor, cw.Tensor, cw.Tensor], cw.Tensor]
"""Causal attention, from queries, keys and values of shape (N, heads, length, width)."""
NextLogits = Callable[[cw.Tensor, cw.Tensor, Callable[[int], Attend]], cw.Tensor]
"""From tokens, their positions and each block's attention, to the logits after the last token."""
_LEAST_CAPACITY = 128


class Decoder:
    """Holds all that changes between tokens in variables, so that one plan serves each position.

    Their capacity is a power of two, so that similar lengths use them and the plan again.
    """

    def __init__(self, next_logits: NextLogits, most_positions: int) -> None:
        self._next_logits, self._most_positions = next_logits, most_positions
        self._variables: dict[object, cw.Variable] = {}
        """The "tokens", the "position" of the last one, and each block's keys and values."""
        self.step = cw.jit(self._step)

    def generate(
        self, prompts: cw.Tensor, total: int, temperature: float | None, top_k: int | None
    ) -> cw.Tensor:
        """The prompts, continued to a length of `total`."""
        if temperature is None:
            temperature = float(top_k is not None)
        temperature = cw.arguments.number(temperature, "temperature", 0, 1e30)
        top_k = None if top_k is None else cw.arguments.integer(top_k, "top_k", least=1)
        length = prompts.shape[1]
        capacity = min(max(1 << (total - 1).bit_length(), _LEAST_CAPACITY), self._most_positions)

        def attend(block: int, q: cw.Tensor, k: cw.Tensor, v: cw.Tensor) -> cw.Tensor:
            for name, x in ("keys", k), ("values", v):
                self._set(
                    (name, block), cw.pad(_by_head(x), [(0, 0), (0, capacity - length), (0, 0)])
                )
            return cw.scaled_dot_product_attention(q, k, v, is_causal=True)

        logits = self._next_logits(prompts, cw.arange(length), lambda n: partial(attend, n))
        tokens = prompts.astype(cw.DataType.INT64)
        if total == length:
            return tokens
        tokens = cw.concatenate([tokens, _chosen(logits, temperature, top_k)], 1)
        self._set("tokens", cw.pad(tokens, [(0, 0), (0, capacity - length - 1)]))
        self._set("position", cw.tensor([length]))
        for _ in range(length + 1, total):
            self.step(temperature, top_k)
        return self._variables["tokens"][:, :total]

    def _set(self, name: object, value: cw.Tensor) -> None:
        old = self._variables.get(name)
        if old is not None and (old.shape, old.dtype) == (value.shape, value.dtype):
            old.assign(value)
        else:
            self._variables[name] = cw.Variable(value, requires_grad=False)

    def _step(self, temperature: float, top_k: int | None) -> None:
        tokens, position = self._variables["tokens"], self._variables["position"]
        at = position.detach()
        is_seen = cw.arange(tokens.shape[1]) <= at

        def extended(name: object, x: cw.Tensor) -> cw.Tensor:
            cache = self._variables[name]
            cache[:, at] = _by_head(x)
            return cache.reshape(*x.shape[:2], *cache.shape[1:])

        def attend(block: int, q: cw.Tensor, k: cw.Tensor, v: cw.Tensor) -> cw.Tensor:
            return cw.scaled_dot_product_attention(
                q, extended(("keys", block), k), extended(("values", block), v), is_seen
            )

        logits = self._next_logits(tokens[:, at], at, lambda n: partial(attend, n))
        tokens[:, at + 1] = _chosen(logits, temperature, top_k)
        position.assign(at + 1)


def _by_head(x: cw.Tensor) -> cw.Tensor:
    """With four axes a variable would be channels-last, and attention reads rows."""
    return x.reshape(-1, *x.shape[2:])


def _chosen(logits: cw.Tensor, temperature: float, top_k: int | None) -> cw.Tensor:
    """A column of tokens."""
    if not temperature:
        return logits.argmax(1, keepdims=True)
    tokens = None
    if top_k is not None and top_k < logits.shape[1]:
        logits, tokens = cw.topk(logits, top_k)
    gaps = (logits - logits.max(1, keepdims=True)).astype(logits.dtype.widened)
    # With replacement it draws one number, and not one for each token.
    drawn = cw.multinomial(cw.where(gaps == 0, 1, cw.exp(gaps / temperature)), 1, replacement=True)
    return drawn if tokens is None else cw.take_along_axis(tokens, drawn, 1)
