"""Attention as cuDNN's composite graphs.

cuDNN recognises these by their exact form, and replaces each by a flash-attention kernel. So the
operations, their order and their types are those that NVIDIA's own frontend gives it.
"""

import math

from cudnnwrap.base.descriptors import strided
from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.bindings.cudnn import AttributeType, CudnnReduceTensorOp, RngDistribution
from cudnnwrap.cuda.bindings.cudnn import CudnnPointwiseMode as Mode
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.cudnn.graph import BackendGraph, BackendTensor
from cudnnwrap.library.calls.attention import HEADS, LENGTH, WIDTH, Scoring
from cudnnwrap.library.calls.call import Operands

WHOLE_OPERATIONS = 92100
"""From this version on, softmax and a diagonal mask are one operation each."""


class AttentionGraph(BackendGraph):
    """The forward graph, or the backward one if `layouts` has "do".

    `layouts` has four axes for each buffer. Beside the call's operands there are "offset" for
    dropout, and scratch for the backward graph: "delta", and "dq_sums" unless the engine is to
    keep all the scores' gradients in its workspace.
    """

    def __init__(self, library: Library, scoring: Scoring, layouts: Operands) -> None:
        super().__init__(library)
        self._scoring = scoring
        self._has_whole_operations = library.cudnnGetVersion() >= WHOLE_OPERATIONS
        is_backward = "do" in layouts
        transposed = ("k", "v") if is_backward else ("k",)
        self._shape = (*layouts["q"].shape[:WIDTH], layouts["k"].shape[LENGTH])
        if (bias := layouts.get("bias")) and bias.shape[LENGTH] != self._shape[LENGTH]:
            # cuDNN documents broadcasting only over the batch and the heads.
            shape = (*bias.shape[:LENGTH], *self._shape[LENGTH:])
            layouts = layouts | {"bias": strided(shape, bias.dtype, (*bias.strides[:LENGTH], 0, 1))}
        self._named = {
            name: self.tensor(name, layout.transpose() if name in transposed else layout)
            for name, layout in layouts.items()
        }
        self._dtype = layouts["q"].dtype
        self._queries, self._keys = map(self._named.get, ("q_lengths", "kv_lengths"))
        self._scale = self._number(scoring.scale)
        if is_backward:
            self._backward()
        else:
            self._forward()
        # The engine rounds the float32 intermediates of a product to the type of q.
        self.multiplies_float32 = self._dtype is DataType.FLOAT32

    def _forward(self) -> None:
        named, dropout = self._named, self._scoring.dropout
        scores = self._masked(self._scores())
        weights = self.virtual(self._shape, self._dtype)
        if dropout:
            kept = self._times(self._softmax(scores, self.virtual(self._shape)), self._kept())
            self.pointwise(Mode.MUL, kept, self._number(1 / (1 - dropout)), out=weights)
        else:
            self._softmax(scores, weights)
        self._product(weights, named["v"], named["o"], M=self._queries, K=self._keys)

    def _backward(self) -> None:
        named, dropout = self._named, self._scoring.dropout
        kept = [self._kept()] if dropout else []
        rescale = [self._number(1 / (1 - dropout))] if dropout else []
        _, heads, queries, width = shape = named["o"].layout.shape
        # These strides describe no real layout, but they are the ones that NVIDIA tests with.
        strides = heads * queries * width, queries * width, heads * width, 1
        products = self.virtual(shape, strides=strides)
        self.pointwise(Mode.MUL, named["do"], named["o"], out=products)
        sums = self._over_rows(CudnnReduceTensorOp.ADD, products)
        delta = self.pointwise(Mode.MUL, sums, self._number(1 - dropout), out=named["delta"])
        shifted = self.pointwise(Mode.SUB, self._scores(), named["lse"])
        weights = self.pointwise(Mode.EXP, self._masked(shifted))
        self._key_gradient(self._times(weights, *kept, *rescale), named["do"], named["dv"])

        dp = self._product(named["do"], named["v"], M=self._queries, N=self._keys)
        centred = self.pointwise(Mode.SUB, self._times(dp, *kept), delta)
        ds = self._times(centred, weights, *rescale)
        if "dbias" in named:
            self.reduction(CudnnReduceTensorOp.ADD, ds, named["dbias"])
        ds = self._times(ds, self._scale)
        self._key_gradient(ds, named["q"], named["dk"])
        k = self._transposed(named["k"], self.compute)
        dq = self._product(ds, k, named.get("dq_sums", named["dq"]), M=self._queries, K=self._keys)
        if "dq_sums" in named:
            self.pointwise(Mode.IDENTITY, dq, out=named["dq"])

    def _scores(self) -> BackendTensor:
        named = self._named
        products = self._product(named["q"], named["k"], M=self._queries, N=self._keys)
        scores = self._times(products, self._scale)
        return self.pointwise(Mode.ADD, scores, named["bias"]) if "bias" in named else scores

    def _softmax(self, scores: BackendTensor, out: BackendTensor) -> BackendTensor:
        """It also writes the log-sum-exp."""
        lse = self._named["lse"]
        if self._has_whole_operations:
            self.add("SOFTMAX", XDESC=scores, YDESC=out, STATS_DESC=lse)
            return out
        largest = self._over_rows(CudnnReduceTensorOp.MAX, scores)
        powers = self.pointwise(Mode.EXP, self.pointwise(Mode.SUB, scores, largest))
        total = self._over_rows(CudnnReduceTensorOp.ADD, powers)
        self.pointwise(Mode.ADD, largest, self.pointwise(Mode.LOG, total), out=lse)
        return self.pointwise(Mode.DIV, powers, total, out=out)

    def _kept(self) -> BackendTensor:
        """Dropout's mask, of ones and zeros."""
        settings = self.descriptor(
            "RNG",
            DISTRIBUTION=(AttributeType.RNG_DISTRIBUTION, RngDistribution.BERNOULLI),
            BERNOULLI_DIST_PROBABILITY=(AttributeType.DOUBLE, 1 - self._scoring.dropout),
        )
        named, mask = self._named, self.virtual(self._shape)
        self.add("RNG", YDESC=mask, DESC=settings, SEED=named["seed"], OFFSET_DESC=named["offset"])
        return mask

    def _key_gradient(self, scores: BackendTensor, rows: BackendTensor, out: BackendTensor) -> None:
        """`out = scores.T @ rows`, summed over the query heads that share a key head."""
        shape = (*self._shape[:LENGTH], *out.layout.shape[LENGTH:])
        is_grouped = shape[HEADS] != out.layout.shape[HEADS]
        product = self.virtual(shape, self._dtype) if is_grouped else out
        transposed = self._transposed(scores, self._dtype)
        self._product(transposed, rows, product, M=self._keys, K=self._queries)
        if is_grouped:
            self.reduction(CudnnReduceTensorOp.ADD, product, out)

    def _masked(self, scores: BackendTensor) -> BackendTensor:
        scoring, (queries, keys) = self._scoring, self._shape[LENGTH:]
        if self._queries and self._keys:
            rows, columns = self._positions(scores, DataType.INT32)
            inside = (
                self._test(Mode.CMP_LT, rows, self._queries),
                self._test(Mode.CMP_LT, columns, self._keys),
            )
            seen = self._test(Mode.LOGICAL_AND, *inside)
            scores = self.pointwise(Mode.BINARY_SELECT, scores, self._number(-math.inf), seen)
        ends = [self._keys, self._queries] if scoring.from_end else []
        if scoring.after is not None:
            counts = [end or self._integer(n) for end, n in zip(ends, (keys, queries))]
            after = self._integer(scoring.after) if scoring.after else None
            scores = self._band(scores, Mode.CMP_GE, after, *counts)
        if scoring.before is not None:
            window = scoring.before + 1
            if ends and self._keys:
                return self._band(scores, Mode.CMP_GT, self._integer(window), *ends)
            shift = keys - queries if ends else 0
            return self._band(scores, Mode.CMP_GT, self._number(window - shift))
        return scores

    def _band(
        self,
        scores: BackendTensor,
        comparison: Mode,
        bound: BackendTensor | None,
        keys: BackendTensor | None = None,
        queries: BackendTensor | None = None,
    ) -> BackendTensor:
        """Mask one side of a diagonal.

        CMP_GE keeps `row + keys - queries + bound >= column`, and CMP_GT keeps
        `column + bound - keys + queries > row`. A term that is None is left out.
        """
        hidden, is_right = self._number(-math.inf), comparison is Mode.CMP_GE
        if self._has_whole_operations:
            out = self.virtual(self._shape)
            self.add(
                "DIAGONAL_BAND_MASK",
                XDESC=scores,
                BDESC=hidden,
                YDESC=out,
                SEQ_LEN_KVDESC=keys,
                SEQ_LEN_QDESC=queries,
                SHIFT_RIGHT_BOUND_DESC=bound if is_right else None,
                LEFT_BOUND_DESC=None if is_right else bound,
                COMPARISON_MODE=comparison,
            )
            return out
        rows, columns = self._positions(scores, self.compute)
        if is_right:
            left, right = rows, columns
            terms = [(Mode.ADD, keys), (Mode.SUB, queries), (Mode.ADD, bound)]
        else:
            left, right = columns, rows
            terms = [(Mode.ADD, bound), (Mode.SUB, keys), (Mode.ADD, queries)]
        for mode, term in terms:
            if term:
                dtype = term.layout.dtype
                out = self.virtual(self._shape, dtype)
                left = self.pointwise(mode, left, term, out=out, MATH_PREC=dtype)
        return self.pointwise(
            Mode.BINARY_SELECT, scores, hidden, self._test(comparison, left, right)
        )

    def _positions(self, scores: BackendTensor, precision: DataType) -> list[BackendTensor]:
        """Each score's row, and its column."""
        return [
            self.pointwise(
                Mode.GEN_INDEX,
                scores,
                out=self.virtual(self._shape, DataType.INT32),
                AXIS=axis,
                MATH_PREC=precision,
            )
            for axis in (LENGTH, WIDTH)
        ]

    def _test(self, mode: Mode, a: BackendTensor, b: BackendTensor) -> BackendTensor:
        return self.pointwise(mode, a, b, MATH_PREC=DataType.BOOL)

    def _times(self, x: BackendTensor, *factors: BackendTensor) -> BackendTensor:
        for factor in factors:
            x = self.pointwise(Mode.MUL, x, factor, out=self.virtual(x.layout.shape))
        return x

    def _product(
        self,
        a: BackendTensor,
        b: BackendTensor,
        out: BackendTensor | None = None,
        **extents: BackendTensor | None,
    ) -> BackendTensor:
        """`extents` give each sample's own M, N or K."""
        overrides = {f"GEMM_{name}_OVERRIDE_DESC": extent for name, extent in extents.items()}
        return self.matmul(a, b, out, **overrides)

    def _over_rows(self, operator: CudnnReduceTensorOp, x: BackendTensor) -> BackendTensor:
        return self.reduction(operator, x, self.virtual((*self._shape[:WIDTH], 1)))

    def _transposed(self, x: BackendTensor, dtype: DataType) -> BackendTensor:
        """cuDNN's reshape is a view: the same elements under other strides."""
        layout = x.layout.transpose()
        view = self.virtual(layout.shape, dtype, layout.strides)
        self.add("RESHAPE", XDESC=x, YDESC=view)
        return view

    def _number(self, value: float) -> BackendTensor:
        return self.scalar(value, 4)

    def _integer(self, value: int) -> BackendTensor:
        return self.scalar(value, 4, DataType.INT32)
