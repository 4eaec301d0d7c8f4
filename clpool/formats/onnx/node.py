"""One node as its translator sees it: inputs that are already values, and attributes checked against the schema."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, defs, helper

from clpool.errors import NetworkError
from clpool.formats.onnx.storage import Storage, type_name
from clpool.formats.onnx.values import BATCH_SIZES, Empty, Extent, NoElements, Packed, Parts, Value, elements
from clpool.network import layers
from clpool.network.graph import FLOAT, Array, Tensor, constant, weight_names
from clpool.network.pointwise import Cast

Result = Value | Empty
Known = Result | Packed | Parts
Translator = Callable[["Node"], Known | Sequence[Known]]
Subgraph = Callable[[Sequence[Known]], list[Known]]
"""Translates a subgraph once more, for these inputs."""

OPERATORS: dict[str, Translator] = {}

_MAX_LIST = 1 << 12


def translates(*types: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        OPERATORS.update(dict.fromkeys(types, translator))
        return translator

    return register


@cache
def _schema(op_type: str, opset: int) -> defs.OpSchema:
    """An operator from a later opset has its first meaning: leela2onnx writes LayerNormalization into any opset."""
    for version in range(opset, defs.onnx_opset_version() + 1):
        if defs.has(op_type, version):
            return defs.get_schema(op_type, version)
    raise NetworkError("the installed onnx package does not know this operator")


class Node:
    def __init__(
        self,
        op_type: str,
        opset: int,
        inputs: Sequence[Known | None],
        outputs: Sequence[str],
        attributes: Mapping[str, AttributeProto],
        storage: Storage,
        enter: Callable[[GraphProto], Subgraph],
    ) -> None:
        self.type = op_type
        self.opset = opset
        self.inputs = inputs
        self.outputs = outputs
        self.given = attributes
        self.storage = storage
        self._enter = enter
        self.operands: list[Value] = []
        """The inputs that the translator has asked for as tensors, and not as lists of numbers."""
        self.assumptions: list[Tensor] = []
        """Conditions on weights, for what the translator has read from them."""
        self.schema = schema = _schema(op_type, opset)
        self._declared = schema.attributes
        for what, count, low, high in (
            ("inputs", len(inputs), schema.min_input, schema.max_input),
            ("outputs", len(outputs), schema.min_output, schema.max_output),
        ):
            if not low <= count <= high:
                raise NetworkError(f"it cannot have {count} {what}")
        for name, attribute in attributes.items():
            if name not in self._declared:
                raise NetworkError(f"it has no attribute {name!r} in opset {opset}")
            kind: Any = self._declared[name].type  # an enum, which onnx's type stubs do not say
            if attribute.type != kind.value or attribute.ref_attr_name or math.isnan(attribute.f):
                raise NetworkError(f"attribute {name!r} is not a valid {kind.name}")
        if missing := [name for name, rule in self._declared.items() if rule.required and name not in attributes]:
            raise NetworkError(f"it lacks the attribute {missing[0]!r}")

    def with_inputs(self, inputs: Sequence[Known | None]) -> "Node":
        node = Node(self.type, self.opset, inputs, self.outputs, self.given, self.storage, self._enter)
        node.assumptions = self.assumptions
        return node

    def subgraph(self, name: str, outputs: int) -> Subgraph:
        if len((graph := self.attribute(name)).output) != outputs:
            raise NetworkError(f"its {name} must have {outputs} outputs, not {len(graph.output)}")
        return self._enter(graph)

    def attribute(self, name: str, otherwise: Any = None) -> Any:
        """The node's own value, else the schema's default, else `otherwise`."""
        attribute = self.given.get(name) or (self._declared[name].default_value if name in self._declared else None)
        if attribute is None or attribute.type == AttributeProto.UNDEFINED:
            return otherwise
        value = helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def choice(self, name: str, *allowed: Any) -> Any:
        """An attribute with few valid values. The first is the default where the schema has none."""
        if (value := self.attribute(name, allowed[0])) not in allowed:
            raise NetworkError(f"{name}={value!r} is not supported; expected one of {list(allowed)}")
        return value

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def wants(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index])

    def argument(self, index: int) -> Known:
        if index >= len(self.inputs) or (x := self.inputs[index]) is None:
            raise NetworkError(f"input {index} is missing")
        return x

    def parts(self, index: int) -> tuple[Result, ...]:
        if not isinstance(x := self.argument(index), Parts):
            raise NetworkError(f"input {index} must be a sequence")
        return x.items

    def maybe_empty(self, index: int) -> Result:
        if isinstance(x := self.argument(index), Parts):
            raise NetworkError(f"input {index} must be a tensor, not a sequence")
        if isinstance(x, Packed):
            raise NetworkError(f"elements of type {type_name(x.code)} are not supported, except in DequantizeLinear")
        return x

    def input(self, index: int) -> Value:
        if isinstance(x := self.maybe_empty(index), Empty):
            raise NoElements(f"input {index}, of shape {list(x.extents)}, has no elements")
        return self.operand(x)

    def operand(self, x: Value) -> Value:
        self.operands.append(x)
        return x

    def real(self, index: int) -> Value:
        if (x := self.input(index)).dtype != FLOAT:
            raise NetworkError(f"input {index} must hold floats, not {x.dtype}")
        return x

    def weights(self, index: int) -> Value:
        """An operand in which a stored infinity can only be damage."""
        x = self.real(index)
        if x.tensor.value is not None and not x.tensor.name and np.isinf(x.tensor.value).any():
            raise NetworkError(f"the weights at input {index} hold infinite values")
        return x

    def known(self, index: int) -> Array:
        """The elements, in one row, of a short input that is fixed at load."""
        if isinstance(x := self.maybe_empty(index), Empty):
            return np.empty(0, x.dtype)
        if x.by_size is not None or x.batch is not None:
            raise NetworkError(f"input {index} must be a constant, but depends on the batch")
        if not x.tensor.static:
            raise NetworkError(f"input {index} must be a constant, but is computed from the network's inputs")
        if x.tensor.size > _MAX_LIST:
            raise NetworkError(f"input {index} must be a short list, not {x}")
        return self.fixed(x.tensor).ravel()

    def fixed(self, tensor: Tensor) -> Array:
        """The elements of a static tensor, which from now on no swap may change."""
        array = elements(tensor)
        if weight_names(tensor):
            rounded = Cast(tensor.dtype)(tensor)  # the reference may hold it in doubles
            self.assumptions.append(layers.apply("equal", rounded, constant(array)))
        return array

    def scalar(self, index: int) -> Any:
        if (known := self.known(index)).size != 1:
            raise NetworkError(f"input {index} must be one number, not {known.size}")
        return known.item()

    def integers(self, index: int, attribute: str = "") -> list[int]:
        """A list that is an input, or in older opsets the attribute of this name. Empty where it is neither."""
        if attribute in self.given or not self.has(index):
            return list(self.attribute(attribute, []))
        if (known := self.known(index)).dtype.kind not in "iu":
            raise NetworkError(f"input {index} must hold integers, not {known.dtype}")
        return list(known.tolist())

    def extents(self, index: int, attribute: str = "") -> list[Extent]:
        """As `integers`, but an entry may be a multiple of a symbolic batch size."""
        x = self.inputs[index] if self.has(index) else None
        if not isinstance(x, Value) or x.by_size is None or x.dtype.kind not in "iu":
            return [Extent(n) for n in self.integers(index, attribute)]
        extents = []
        for entry in x.by_size.reshape(len(BATCH_SIZES), -1).T:
            scaled = bool((entry != entry[0]).any())
            if scaled and (entry[0] < 1 or (entry != entry[0] * BATCH_SIZES).any()):
                raise NetworkError(
                    f"it mixes positions with each other: input {index} is not a multiple of the batch size"
                )
            extents.append(Extent(int(entry[0]), scaled))
        return extents
