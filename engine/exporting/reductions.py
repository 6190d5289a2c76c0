"""Primitives that combine the values along axes: sums, extremes, rankings and matrix products."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto

from engine.exporting.graph import Graph, Tensor, Unsupported, Value


def reduced(op: str, graph: Graph, x: Value, *, axes: Sequence[int], **_: Any) -> Tensor:
    x = graph.tensor(x)
    if not axes:
        return x
    if x.dtype == np.bool_:
        numbers = replace(
            x, name=graph.add("Cast", x.name, to=TensorProto.FLOAT), dtype=np.dtype("f")
        )
        found = reduced(op, graph, numbers, axes=axes)
        return replace(
            found, name=graph.add("Cast", found.name, to=TensorProto.BOOL), dtype=x.dtype
        )
    return _without(x, axes, graph.add(op, x.name, sorted(x.places(axes)), keepdims=0))


def _without(x: Tensor, axes: Sequence[int], name: str) -> Tensor:
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    order = tuple(kept.index(axis) for axis in x.order if axis in kept)
    return Tensor(name, tuple(x.shape[axis] for axis in kept), x.dtype, order)


def place_of(op: str, graph: Graph, x: Value, *, axes: Sequence[int], **_: Any) -> Tensor:
    x = graph.tensor(x)
    places = graph.add(op, x.name, axis=x.places(axes)[0], keepdims=0)
    return _as_int32(graph, _without(x, axes, places))


def _as_int32(graph: Graph, x: Tensor) -> Tensor:
    return replace(x, name=graph.add("Cast", x.name, to=TensorProto.INT32), dtype=np.dtype("i4"))


def cumsum(graph: Graph, x: Value, *, axis: int, reverse: bool) -> Tensor:
    x = graph.tensor(x)
    return replace(x, name=graph.add("CumSum", x.name, x.order.index(axis), reverse=int(reverse)))


def top_k(
    graph: Graph, x: Value, *, k: int, axis: int = -1, largest: int = 1, **_: Any
) -> list[Tensor]:
    x, axis = graph.tensor(x), axis % len(x.shape)
    place, count = x.order.index(axis), graph.lengths((k,))
    name = graph.add("TopK", x.name, count, outputs=2, axis=place, largest=largest)
    values = replace(x, name=name, shape=(*x.shape[:axis], k, *x.shape[axis + 1 :]))
    return [values, _as_int32(graph, replace(values, name=graph.nodes[name].outputs[1]))]


def sort(graph: Graph, x: Value, *others: Value, dimension: int, **_: Any) -> list[Tensor]:
    if others:
        raise Unsupported("of several arrays together")
    return top_k(graph, x, k=x.shape[dimension], axis=dimension, largest=0)[:1]


def dot_general(graph: Graph, x: Value, y: Value, *, dimension_numbers: Any, **_: Any) -> Value:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_free = [a for a in range(len(x.shape)) if a not in (*x_summed, *x_batch)]
    y_free = [a for a in range(len(y.shape)) if a not in (*y_summed, *y_batch)]
    batch, rows = [x.shape[a] for a in x_batch], [x.shape[a] for a in x_free]
    columns, depth = [y.shape[a] for a in y_free], math.prod(x.shape[a] for a in x_summed)
    stacked = [*batch, math.prod(rows)] if batch or not rows else rows
    x = graph.viewed(graph.transposed(x, [*x_batch, *x_free, *x_summed]), [*stacked, depth])
    y = graph.transposed(y, [*y_batch, *y_summed, *y_free])
    y = graph.viewed(y, [*batch, depth, math.prod(columns)])
    name = graph.add("MatMul", graph.arranged(x).name, graph.arranged(y).name)
    product = Tensor(name, (*stacked, y.shape[-1]), x.dtype, tuple(range(len(stacked) + 1)))
    return graph.viewed(product, [*batch, *rows, *columns])


def layer_norm(graph: Graph, x: Value, gain: Value, offset: Value, epsilon: Any) -> list[Tensor]:
    x, *weights = map(graph.arranged, (x, gain, offset))
    names = (own.name for own in (x, *weights))
    return [replace(x, name=graph.add("LayerNormalization", *names, epsilon=float(epsilon)))]


_REDUCTIONS = {"sum": "Sum", "max": "Max", "min": "Min", "prod": "Prod", "and": "Min", "or": "Max"}
RULES: dict[str, Any] = {rule.__name__: rule for rule in (cumsum, dot_general, sort, top_k)}
RULES |= {f"reduce_{n}": functools.partial(reduced, f"Reduce{op}") for n, op in _REDUCTIONS.items()}
RULES |= {op.lower(): functools.partial(place_of, op) for op in ("ArgMax", "ArgMin")}
