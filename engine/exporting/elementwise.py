"""Primitives that work value by value. ONNX broadcasts for them, so nothing is expanded."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from engine.exporting.graph import Graph, Tensor, Unsupported, Value

_SAME = "abs add and ceil cos cosh sin sinh tan acos asin atan acosh asinh atanh exp floor log "
_SAME += "max min mul neg not or pow round sign sqrt sub tanh xor"
_OPS = {name: name.capitalize() for name in _SAME.split()}
_OPS |= {"add_any": "Add", "eq": "Equal", "gt": "Greater", "lt": "Less"}
_OPS |= {"ge": "GreaterOrEqual", "le": "LessOrEqual"}
UNCHANGING = ("copy", "copy_p", "name", "sharding_constraint", "stop_gradient")
NORM_EPSILON = 2.0**-16  # some runtimes refuse 0; this one and the variance add up to 1 exactly


def translated(graph: Graph, name: str, values: list[Value], dtype: Any, **params: Any) -> Tensor:
    """In the order of the largest operand. `dtype` is the result's."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    rank = max(len(x.shape) for x in values)
    largest = max(tensors, key=lambda x: (len(x.shape), graph.size(x.shape)))
    order = largest.order or tuple(range(rank))
    operands = [graph.arranged(x, order) for x in values]
    lengths = zip(*(x.shape for x in operands), strict=True)
    shape = tuple(next((n for n in own if n != 1), 1) for own in lengths)
    names = [
        graph.constant(x.reshape(())) if isinstance(x, np.ndarray) and x.size == 1 else own.name
        for x, own in zip(values, operands, strict=True)
    ]
    result = Tensor("", shape, dtype, order)
    made = _as_norm(graph, name, operands, result) or _as_softmax(graph, name, operands, result)
    made = made or _formula(graph, name, names, operands[-1].dtype, result, params)
    return Tensor(made, shape, dtype, order)


def _formula(
    graph: Graph, name: str, names: list[str], dtype: np.dtype, result: Tensor, params: Any
) -> str:
    op, x, number = graph.add, names[0], functools.partial(np.array, dtype=dtype)

    def cast(x: str, to: np.dtype) -> str:
        return op("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(to))

    def erf(x: str) -> str:
        """Runtimes know GELU by a division before its Erf."""
        product = graph.maker(x, "Mul")
        if product and (factor := graph.constants.get(product.inputs[1], number(0))).all():
            x = op("Div", product.inputs[0], 1 / factor)
        return op("Erf", x)

    match name:
        case "max" if _is(graph, names[1], 0) and dtype == np.float32:
            return op("Relu", x)
        case "max" if _is(graph, x, -np.inf):
            return names[1]
        case "and" | "or" | "xor" | "not" if dtype != np.bool_:
            return op(f"Bitwise{_OPS[name]}", *names)
        case "pow":
            return op("Pow", x, cast(names[1], result.dtype))
        case "round" if not params["rounding_method"]:  # away from zero
            return op("Mul", op("Sign", x), op("Floor", op("Add", op("Abs", x), number(0.5))))
        case "add" | "mul" if x in graph.constants:
            return op(_OPS[name], names[1], x)
        case _ if name in _OPS:
            return op(_OPS[name], *names)
        case "logistic" if len(result.shape) > 2:
            return op("Sigmoid", x)
        case "select_n" if len(names) != 3:
            raise Unsupported("among more than two cases")
        case "select_n":
            chosen, no, yes = cast(x, np.dtype(bool)), *names[1:]
            if dtype == np.bool_:  # which Where does not take
                return op("Or", op("And", chosen, yes), op("And", op("Not", chosen), no))
            return op("Where", chosen, yes, no)
    formulas: dict[str, Callable[[], str]] = {
        "clamp": lambda: op("Min", op("Max", names[1], x), names[2]),
        "convert_element_type": lambda: x if dtype == result.dtype else cast(x, result.dtype),
        "div": lambda: op("Div", *names),
        "erf": lambda: erf(x),
        "erfc": lambda: op("Sub", number(1), erf(x)),
        "exp2": lambda: op("Pow", number(2), x),
        "expm1": lambda: op("Sub", op("Exp", x), number(1)),
        "integer_pow": lambda: _power(graph, x, params["y"], dtype),
        "is_finite": lambda: op("Less", op("Abs", x), number(np.inf)),
        "log1p": lambda: op("Log", op("Add", x, number(1))),
        # Runtimes round Sigmoid's tails to 0, where calibration would magnify the difference.
        "logistic": lambda: op("Div", number(1), op("Add", op("Exp", op("Neg", x)), number(1))),
        "ne": lambda: op("Not", op("Equal", *names)),
        "rem": lambda: op("Mod", *names, fmod=1),
        "rsqrt": lambda: op("Reciprocal", op("Sqrt", x)),
        "square": lambda: op("Mul", x, x),
    }
    return formulas[name]()


NAMES = {*_OPS, "clamp", "convert_element_type", "div", "erf", "erfc", "exp2", "expm1", "ne", "rem"}
NAMES |= {"integer_pow", "is_finite", "log1p", "logistic", "rsqrt", "select_n", "square"}


def _is(graph: Graph, name: str, number: float) -> bool:
    value = graph.constants.get(name)
    return value is not None and value.size == 1 and value.item() == number


def _power(graph: Graph, x: str, exponent: int, dtype: np.dtype) -> str:
    if 1 <= exponent <= 4:  # Pow is many times slower
        return functools.reduce(functools.partial(graph.add, "Mul"), [x] * exponent)
    return graph.add("Pow", x, np.array(exponent, dtype))


def _as_norm(graph: Graph, name: str, operands: list[Tensor], result: Tensor) -> str:
    """Arithmetic with a constant for each channel of a feature map, which `folding` can merge."""
    if name not in ("add", "sub", "mul") or len(result.shape) != 4 or result.dtype != np.float32:
        return ""
    x, other = operands[::-1] if name != "sub" and operands[0].name in graph.constants else operands
    by_channel = other.stored == (1, x.stored[1], 1, 1) and x.order[1] == 3
    if not by_channel or other.name not in graph.constants:
        return ""
    given = graph.constants[other.name].ravel()
    ones, zeros = np.ones_like(given), np.zeros_like(given)
    gain, offset = {"mul": (given, zeros), "add": (ones, given), "sub": (ones, -given)}[name]
    statistics = zeros, ones - NORM_EPSILON
    return graph.add("BatchNormalization", x.name, gain, offset, *statistics, epsilon=NORM_EPSILON)


def _as_softmax(graph: Graph, name: str, operands: list[Tensor], result: Tensor) -> str:
    """exp(x - shift) / sum(exp(x - shift)) along one axis, as the operator that runtimes fuse."""
    power = graph.maker(operands[0].name, "Exp") if name == "div" else None
    if not power:
        return ""
    total = graph.maker(_unshaped(graph, operands[1].name), "ReduceSum")
    if not total or total.inputs[0] != operands[0].name:
        return ""
    axes, stored = graph.constants[total.inputs[1]].tolist(), result.stored
    if len(axes) > 1 or operands[1].stored != (*stored[: axes[0]], 1, *stored[axes[0] + 1 :]):
        return ""
    x = power.inputs[0]
    if shifted := graph.maker(x, "Sub"):
        peak = graph.maker(_unshaped(graph, shifted.inputs[1]), "ReduceMax")
        shaped_alike = _shaping(graph, shifted.inputs[1]) == _shaping(graph, operands[1].name)
        if peak and shaped_alike and peak.inputs == [shifted.inputs[0], total.inputs[1]]:
            x = shifted.inputs[0]
    return graph.add("Softmax", x, axis=axes[0])


def _unshaped(graph: Graph, name: str) -> str:
    return reshape.inputs[0] if (reshape := graph.maker(name, "Reshape")) else name


def _shaping(graph: Graph, name: str) -> str:
    return reshape.inputs[1] if (reshape := graph.maker(name, "Reshape")) else ""
