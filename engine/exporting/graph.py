"""An ONNX graph under construction, which puts off transposes and broadcasts until they are needed.

ONNX convolves with channels first and JAX with them last. Since each tensor remembers the order in
which it is stored, a whole network needs one transpose, and not two for each layer.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

Shape = tuple[Any, ...]  # integers, and JAX's expressions in the batch size
_ANY_BATCH = 10_007  # a prime, so that no other length divides it


class Unsupported(Exception):
    """Names the use of a primitive that has no translation."""


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: Shape  # in JAX's order; 1 along the axes that are yet to be broadcast
    dtype: np.dtype
    order: tuple[int, ...]  # JAX's axis at each stored place

    @property
    def stored(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    def places(self, axes: Sequence[int]) -> list[int]:
        return [self.order.index(axis) for axis in axes]


Value = Tensor | np.ndarray  # an array is a constant, and may await a broadcast too


@dataclass
class Node:
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)


class Graph:
    def __init__(self, name: str, shape: Shape, dtype: np.dtype) -> None:
        self.input = Tensor(name, shape, dtype, tuple(range(len(shape))))
        self.nodes: dict[str, Node] = {}  # by first output, in the order of computing
        self.constants: dict[str, np.ndarray] = {}
        self._known: dict[str, str] = {}

    def constant(self, value: Any) -> str:
        array = np.array(value, order="C", copy=None)
        content = xxhash.xxh3_128(f"{array.dtype}{array.shape}".encode())
        content.update(array.data)
        self.constants[name := f"constant_{content.hexdigest()}"] = array
        return name

    def add(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> str:
        """The name of the node's first output. Inputs are names, or else constants."""
        names = [own if isinstance(own, str) else self.constant(own) for own in inputs]
        name = self._known.setdefault(repr((op, names, attributes)), f"{op}_{len(self.nodes)}")
        results = [name, *(f"{name}_{number}" for number in range(1, outputs))]
        self.nodes.setdefault(name, Node(op, names, results, attributes))
        return name

    def maker(self, name: str, op: str) -> Node | None:
        node = self.nodes.get(name)
        return node if node and node.op == op else None

    def lengths(self, shape: Shape) -> str:
        """int64 [rank], computed from the input's own length where it depends on that."""
        if is_fixed(shape):
            return self.constant(np.array(shape, np.int64))
        parts = ((0, n) if is_fixed((n,)) else divmod(n, self.input.shape[0]) for n in shape)
        times, rest = zip(*parts, strict=True)
        if not is_fixed((*times, *rest)):
            raise Unsupported(f"on the shape {shape}")
        batch = self.add("Shape", self.input.name, end=1)
        return self.add("Add", self.add("Mul", batch, self.lengths(times)), self.lengths(rest))

    def reshaped(self, name: str, shape: Shape) -> str:
        if earlier := self.maker(name, "Reshape"):
            name = earlier.inputs[0]
        free = tuple(length if is_fixed((length,)) else -1 for length in shape)
        return self.add("Reshape", name, self.lengths(free if free.count(-1) < 2 else shape))

    def arranged(self, x: Value, order: Sequence[int] | None = None) -> Tensor:
        """`x` stored in this order, or in JAX's. A scalar gains axes to match."""
        order = tuple(range(len(x.shape)) if order is None else order)
        shape = x.shape or (1,) * len(order)
        if isinstance(x, np.ndarray):
            name = self.constant(x.transpose(order) if x.size > 1 else x.reshape(shape))
            return Tensor(name, shape, x.dtype, order)
        result = replace(x, shape=shape, order=order)
        if [a for a in x.order if shape[a] != 1] != [a for a in order if shape[a] != 1]:
            return replace(result, name=self.add("Transpose", x.name, perm=x.places(order)))
        same = result.stored == x.stored
        return result if same else replace(result, name=self.reshaped(x.name, result.stored))

    def whole(self, x: Value, shape: Shape) -> Value:
        """With its broadcast carried out."""
        if x.shape == shape:
            return x
        if isinstance(x, np.ndarray) and is_fixed(shape):
            return np.broadcast_to(x, shape)
        wide = replace(self.tensor(x), shape=shape)
        return replace(wide, name=self.add("Expand", wide.name, self.lengths(wide.stored)))

    def tensor(self, x: Value) -> Tensor:
        return x if isinstance(x, Tensor) else self.arranged(x)

    def transposed(self, x: Value, permutation: Sequence[int]) -> Value:
        if isinstance(x, np.ndarray):
            return x.transpose(permutation)
        order = tuple(list(permutation).index(axis) for axis in x.order)
        return replace(x, shape=tuple(x.shape[axis] for axis in permutation), order=order)

    def viewed(self, x: Value, shape: Sequence[Any]) -> Value:
        """JAX's reshape, in the order that `x` is stored in if that allows it."""
        shape = tuple(shape)
        if isinstance(x, np.ndarray) and is_fixed(shape):
            return x.reshape(shape)
        x = self.tensor(x)
        if (order := self._order_of_view(x, shape)) is None:
            x, order = self.arranged(x), tuple(range(len(shape)))
        result = replace(x, shape=shape, order=order)
        same = result.stored == x.stored
        return result if same else replace(result, name=self.reshaped(x.name, result.stored))

    def _order_of_view(self, x: Tensor, shape: Shape) -> tuple[int, ...] | None:
        """NumPy knows when a reshape needs no copy, and its strides then tell the order."""
        stored = [self.size((length,)) for length in x.stored]
        strides = [math.prod(stored[place + 1 :]) for place in range(len(stored))]
        blank = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), stored, strides)
        try:
            view = blank.transpose(x.places(range(len(stored))))
            view = view.reshape([self.size((length,)) for length in shape], copy=False)
        except ValueError:
            return None
        long = [axis for axis, length in enumerate(shape) if length != 1]
        ranked = iter(sorted(long, key=lambda axis: -view.strides[axis]))
        return tuple(next(ranked) if axis in long else axis for axis in range(len(shape)))

    def size(self, shape: Shape) -> int:
        """For some large batch."""
        if is_fixed(shape):
            return math.prod(shape)
        times, rest = divmod(math.prod(shape), self.input.shape[0])
        return _ANY_BATCH * self.size((times,)) + self.size((rest,))

    def needed(self, output: str) -> list[Node]:
        wanted, kept = {output}, []
        for node in reversed(self.nodes.values()):
            if wanted.intersection(node.outputs):
                wanted.update(node.inputs)
                kept.append(node)
        return kept[::-1]


def is_fixed(shape: Shape) -> bool:
    return all(isinstance(length, int | np.integer) for length in shape)
