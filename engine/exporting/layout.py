"""Primitives that only move values: slicing, padding, joining and indexing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from engine.exporting.graph import Graph, Shape, Tensor, Unsupported, Value, is_fixed

Margins = Sequence[tuple[int, ...]]  # before and after, and perhaps between, for each axis


def broadcast(graph: Graph, x: Value, shape: Shape, axes: Sequence[int]) -> Value:
    """Only adds the axes. `Graph.whole` stretches them, if anything ever needs that."""
    lengths = dict(zip(axes, x.shape, strict=True))
    return graph.viewed(x, [lengths.get(axis, 1) for axis in range(len(shape))])


def sliced(graph: Graph, x: Value, starts: Any, limits: Any, strides: Any = None) -> Tensor:
    x, strides = graph.tensor(x), strides or (1,) * len(starts)
    ranges = list(zip(starts, limits, strides, strict=True))
    axes = [axis for axis, own in enumerate(ranges) if own != (0, x.shape[axis], 1)]
    if not axes:
        return x
    first, last, steps = (graph.lengths(tuple(ranges[a][n] for a in axes)) for n in range(3))
    shape = tuple((limit - start + step - 1) // step for start, limit, step in ranges)
    name = graph.add("Slice", x.name, first, last, x.places(axes), steps)
    return replace(x, name=name, shape=shape)


def part(graph: Graph, x: Value, axis: int, start: Any, limit: Any) -> Tensor:
    starts, limits = [0] * len(x.shape), list(x.shape)
    starts[axis], limits[axis] = start, limit
    return sliced(graph, x, starts, limits)


def dynamic_slice(graph: Graph, x: Value, *starts: Value, slice_sizes: Shape) -> Tensor:
    if any(isinstance(start, Tensor) for start in starts):
        raise Unsupported("at a place that depends on the input")
    first = [
        0 if size == length else int(np.clip(np.asarray(start), 0, length - size))
        for start, size, length in zip(starts, slice_sizes, x.shape, strict=True)
    ]
    return sliced(graph, x, first, [a + b for a, b in zip(first, slice_sizes, strict=True)])


def split(graph: Graph, x: Value, *, sizes: Shape, axis: int) -> list[Tensor]:
    ends = [sum(sizes[:number]) for number in range(len(sizes) + 1)]
    return [part(graph, x, axis, *own) for own in zip(ends, ends[1:], strict=False)]


def unstack(graph: Graph, x: Value, *, axis: int) -> list[Value]:
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    parts = split(graph, x, sizes=(1,) * x.shape[axis], axis=axis)
    return [graph.viewed(own, shape) for own in parts]


def concatenate(graph: Graph, *values: Value, dimension: int) -> Tensor:
    largest = graph.tensor(max(values, key=lambda x: (isinstance(x, Tensor), graph.size(x.shape))))
    names = [graph.arranged(x, largest.order).name for x in values]
    shape = list(largest.shape)
    shape[dimension] = sum(x.shape[dimension] for x in values)
    name = graph.add("Concat", *names, axis=largest.order.index(dimension))
    return replace(largest, name=name, shape=tuple(shape))


def stack(graph: Graph, *values: Value, axis: int) -> Tensor:
    shape = (*values[0].shape[:axis], 1, *values[0].shape[axis:])
    return concatenate(graph, *(graph.viewed(x, shape) for x in values), dimension=axis)


def tile(graph: Graph, x: Value, *, reps: Shape) -> Tensor:
    x = graph.tensor(x)
    name = graph.add("Tile", x.name, graph.lengths(tuple(reps[axis] for axis in x.order)))
    return replace(x, name=name, shape=tuple(a * b for a, b in zip(x.shape, reps, strict=True)))


def rev(graph: Graph, x: Value, *, dimensions: Sequence[int]) -> Tensor:
    x, back = graph.tensor(x), np.full(len(dimensions), -1)
    if not dimensions:
        return x
    beyond = np.full(len(dimensions), np.iinfo(np.int64).min)
    return replace(x, name=graph.add("Slice", x.name, back, beyond, x.places(dimensions), back))


def pad(graph: Graph, x: Value, filling: Value, *, padding_config: Margins) -> Tensor:
    """A negative margin cuts, in JAX and in ONNX."""
    x, margins = graph.tensor(x), [own[:2] for own in padding_config]
    for axis, (before, after, *between) in enumerate(padding_config):
        if any(between):  # each value gets its gap after it, and the last gap is cut
            left, length, right = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            gaps = [(0, between[0] * (own == axis + 1)) for own in range(len(x.shape) + 1)]
            apart = graph.viewed(x, (*left, length, 1, *right))
            apart = pad(graph, apart, filling, padding_config=gaps)
            x = graph.tensor(graph.viewed(apart, (*left, length * (1 + between[0]), *right)))
            margins[axis] = before, after - between[0]
    if all(own == (0, 0) for own in map(tuple, margins)):
        return x
    stored = graph.lengths(tuple(margins[axis][side] for side in (0, 1) for axis in x.order))
    shape = tuple(length + sum(own) for length, own in zip(x.shape, margins, strict=True))
    return replace(
        x, name=graph.add("Pad", x.name, stored, graph.tensor(filling).name), shape=shape
    )


def gather(
    graph: Graph, x: Value, indices: Value, *, dimension_numbers: Any, slice_sizes: Shape, **_: Any
) -> Value:
    """Of the kinds that indexing makes. With a free batch size, even a plain slice is one."""
    numbers = dimension_numbers
    starts: list[Any] = [0] * len(x.shape)
    picked, offsets = list(numbers.start_index_map), numbers.offset_dims
    if isinstance(indices, np.ndarray):  # an index that never varies is the start of a slice
        rows = indices.reshape(-1, len(picked))
        starts = [rows[0, picked.index(a)] if a in picked else 0 for a in range(len(x.shape))]
        varies = (rows != rows[0]).any(0)
        picked, indices = np.compress(varies, picked).tolist(), indices[..., varies]
    lengths = tuple(x.shape[axis] for axis in picked)
    if numbers.operand_batching_dims or not is_fixed(lengths):
        raise Unsupported("with indices for each example")
    if not set(picked) <= set(numbers.collapsed_slice_dims):
        raise Unsupported("of windows")
    sizes = tuple(x.shape[axis] if axis in picked else n for axis, n in enumerate(slice_sizes))
    x = dynamic_slice(graph, x, *starts, slice_sizes=sizes)
    others = [axis for axis in range(len(sizes)) if axis not in picked]
    window = [sizes[axis] for axis in others if axis not in numbers.collapsed_slice_dims]
    leading = indices.shape[:-1] if picked else (1,) * (len(indices.shape) - 1)
    if picked:
        places = graph.add("Cast", graph.arranged(indices).name, to=TensorProto.INT64)
        places = graph.add("Min", graph.add("Max", places, 0), np.array(lengths) - 1)
        name = graph.add("GatherND", graph.arranged(x, (*picked, *others)).name, places)
        shape = (*leading, *(sizes[axis] for axis in others))
        x = Tensor(name, shape, x.dtype, tuple(range(len(shape))))
    x = graph.viewed(x, (*leading, *window))
    order = (*(axis for axis in range(len(x.shape)) if axis not in offsets), *offsets)
    return graph.transposed(x, np.argsort(order).tolist())


RULES: dict[str, Any] = {
    rule.__name__: rule
    for rule in (concatenate, dynamic_slice, gather, pad, rev, split, stack, tile, unstack)
}
RULES["slice"] = lambda graph, x, *, start_indices, limit_indices, strides: sliced(
    graph, x, start_indices, limit_indices, strides
)
RULES["squeeze"] = lambda graph, x, *, dimensions: graph.viewed(
    x, [length for axis, length in enumerate(x.shape) if axis not in dimensions]
)
RULES["reshape"] = lambda graph, x, *, new_sizes, dimensions, **_: graph.viewed(
    graph.transposed(x, dimensions) if dimensions else x, new_sizes
)
