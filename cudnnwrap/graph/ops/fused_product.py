"""A product with an epilogue of any form or with packed weights. Only passes make these ops."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cudnnwrap.base.descriptors import Shape, TensorDescriptor
from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.node import Node, ValueType
from cudnnwrap.graph.op_kinds import LibraryCall, Product
from cudnnwrap.graph.scope import Scope
from cudnnwrap.handler import Handler
from cudnnwrap.ir.expr.scalar import walk
from cudnnwrap.library.calls.fused_product import FusedProduct, PackWeights, ProductEpilogue
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.request import ANY_ALGORITHM, AlgorithmRequest


@dataclass(frozen=True)
class Pack(LibraryCall):
    """The bytes of its input, in the form in which a product reads them."""

    call: PackWeights
    name = "pack"

    def infer(self, *inputs: Node) -> ValueType:
        return (self.call.nbytes,), DataType.UINT8

    def prepare(self, layouts: Sequence[TensorDescriptor], handler: Handler) -> Operation:
        assert handler.cudnn.fused_products
        return handler.cudnn.fused_products.prepare(self.call)


@dataclass(frozen=True)
class Fused(LibraryCall):
    """Its inputs are the factors, and then the operands of the epilogue."""

    product: Product
    shape: Shape
    epilogue: ProductEpilogue | None = None
    packing: PackWeights | None = None
    """If set, the second input is a `Pack` with this call."""
    scopes: tuple[Scope | None, ...] = field(default=(), compare=False)
    """Of the nodes in the epilogue."""

    @property
    def name(self) -> str:
        exprs = walk([self.epilogue.value]) if self.epilogue else []
        ops = dict.fromkeys(x.detail.name.lstrip("_") for x in exprs if x.op == "apply")
        name = f"{self.product.name}: {' '.join(ops)}" if ops else self.product.name
        return f"{name}, packed" if self.packing else name

    def infer(self, *inputs: Node) -> ValueType:
        return self.shape, inputs[0].dtype

    def layout(self, node: Node) -> TensorDescriptor:
        return self.product.layout(node)

    def further_scopes(self) -> Sequence[Scope | None]:
        return self.scopes

    def _of_product(self, layouts: Sequence[TensorDescriptor]) -> list[TensorDescriptor]:
        return [layouts[0], self.packing.weights if self.packing else layouts[1], layouts[-1]]

    def prepare(self, layouts: Sequence[TensorDescriptor], handler: Handler) -> Operation:
        return self.requested(layouts, handler, ANY_ALGORITHM)

    def requested(
        self, layouts: Sequence[TensorDescriptor], handler: Handler, request: AlgorithmRequest
    ) -> Operation:
        """Where no method keeps to the request's workspace, it gives that with the least."""
        assert handler.cudnn.fused_products
        product = self.product.call(self._of_product(layouts))
        call = FusedProduct(product, self.epilogue, tuple(layouts[2:-1]), self.packing, request)
        return handler.cudnn.fused_products.prepare(call)

    def multiplications(self, layouts: Sequence[TensorDescriptor]) -> int:
        return self.product.multiplications(self._of_product(layouts))
