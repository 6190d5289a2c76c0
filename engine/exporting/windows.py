"""Primitives that slide a window: convolution and pooling. ONNX has them with channels first."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from engine.exporting import layout
from engine.exporting.graph import Graph, Tensor, Unsupported, Value


def convolution(graph: Graph, x: Value, kernel: Value, **params: Any) -> Value:
    if params["batch_group_count"] > 1:
        raise Unsupported("with groups of examples")
    x_order, kernel_order, order = params["dimension_numbers"]
    x, kernel = graph.transposed(x, x_order), graph.transposed(kernel, kernel_order)
    strides, dilations = params["window_strides"], params["rhs_dilation"]
    reach = [step * (size - 1) for step, size in zip(dilations, kernel.shape[2:], strict=True)]
    shared = {"dilations": dilations, "group": params["feature_group_count"]}
    shared["kernel_shape"] = kernel.shape[2:]
    if max(params["lhs_dilation"]) > 1:
        y = _transposed(graph, x, kernel, params["lhs_dilation"], params["padding"], reach, shared)
        y = layout.sliced(graph, y, (0,) * len(y.shape), y.shape, (1, 1, *strides))
    else:
        margins = np.array(params["padding"])
        x = graph.arranged(_padded(graph, x, np.minimum(margins, 0), 0))
        margins, weights = np.maximum(margins, 0), graph.arranged(kernel).name
        name = graph.add("Conv", x.name, weights, strides=strides, pads=_pads(margins), **shared)
        sides = _sides(x, margins, reach, strides)
        y = replace(x, name=name, shape=(x.shape[0], kernel.shape[0], *sides))
    return graph.transposed(y, np.argsort(order).tolist())


def _transposed(
    graph: Graph, x: Value, kernel: Value, gaps: Any, padding: Any, reach: Any, shared: Any
) -> Tensor:
    """JAX spreads the input out and pads it. ONNX mirrors the kernel, and cuts the full result."""
    (filters, depth, *window), groups = kernel.shape, shared["group"]
    kernel = graph.viewed(kernel, (groups, filters // groups, depth, *window))
    kernel = graph.transposed(kernel, (0, 2, 1, *range(3, len(kernel.shape))))
    kernel = graph.viewed(kernel, (groups * depth, filters // groups, *window))
    axes = tuple(range(2, len(kernel.shape)))
    if isinstance(kernel, np.ndarray):
        kernel = np.flip(kernel, axes)
    else:
        kernel = layout.rev(graph, kernel, dimensions=axes)
    x, weights = graph.arranged(x), graph.arranged(kernel).name
    spare = np.array(reach)[:, None] - np.array(padding)
    cut = np.maximum(spare, 0)
    name = graph.add("ConvTranspose", x.name, weights, strides=gaps, pads=_pads(cut), **shared)
    sides = (np.array(x.shape[2:]) - 1) * gaps + 1 + reach - cut.sum(1)
    y = replace(x, name=name, shape=(x.shape[0], filters, *sides.tolist()))
    return _padded(graph, y, cut - spare, 0)


def pooling(kind: str, graph: Graph, x: Value, **params: Any) -> Value:
    if max(*params["base_dilation"], *params["window_dilation"]) > 1:
        raise Unsupported("with dilation")
    shape, own = x.shape, [params[n] for n in ("window_dimensions", "window_strides", "padding")]
    by_axis = [(size, step, tuple(margins)) for size, step, margins in zip(*own, strict=True)]
    still = [axis for axis, how in enumerate(by_axis) if how == (1, 1, (0, 0))]
    if len(still) < 2 or len(shape) < 3:  # ONNX wants axes of examples and of channels
        wider = {n: (*params[n], 1) for n in params if n != "padding"}
        wider["padding"] = (*params["padding"], (0, 0))
        y = pooling(kind, graph, graph.viewed(x, (*shape, 1)), **wider)
        return graph.viewed(y, y.shape[:-1])
    axes = [axis for axis in range(len(shape)) if axis not in (still[0], still[-1])]
    order = [still[0], still[-1], *axes]
    window, strides, padding = zip(*(by_axis[axis] for axis in axes), strict=True)
    x = graph.arranged(graph.transposed(x, order))
    x = replace(x, name=graph.add("Neg", x.name)) if kind == "min" else x
    margins = np.clip(padding, 0, np.array(window)[:, None] - 1)  # all that ONNX allows
    x = _padded(graph, x, np.array(padding) - margins, 0 if kind == "sum" else -np.inf)
    shared = {"kernel_shape": window, "strides": strides, "pads": _pads(margins)}
    if kind == "sum":
        mean = graph.add("AveragePool", x.name, count_include_pad=1, **shared)
        name = graph.add("Mul", mean, np.array(math.prod(window), x.dtype))
    else:
        name = graph.add("MaxPool", x.name, **shared)
        name = graph.add("Neg", name) if kind == "min" else name
    sides = _sides(x, margins, [size - 1 for size in window], strides)
    y = replace(x, name=name, shape=(*x.shape[:2], *sides))
    return graph.transposed(y, np.argsort(order).tolist())


def _padded(graph: Graph, x: Value, margins: np.ndarray, filling: float) -> Tensor:
    every = [(0, 0), (0, 0), *margins.tolist()]
    return layout.pad(graph, x, np.array(filling, x.dtype), padding_config=every)


def _pads(margins: np.ndarray) -> list[int]:
    return margins.T.ravel().tolist()


def _sides(x: Tensor, margins: np.ndarray, reach: Sequence[int], strides: Any) -> list[Any]:
    by_axis = zip(x.shape[2:], margins.sum(1).tolist(), reach, strides, strict=True)
    return [(side + added - lost - 1) // step + 1 for side, added, lost, step in by_axis]


RULES: dict[str, Any] = {"conv_general_dilated": convolution}
RULES |= {f"reduce_window_{n}": functools.partial(pooling, n) for n in ("max", "min", "sum")}
