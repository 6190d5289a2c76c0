"""From a traced JAX program to an ONNX graph, primitive by primitive.

Whatever depends on the weights alone is computed here, once, and becomes a constant.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import TensorProto

from engine.errors import UserError
from engine.exporting import elementwise, layout, reductions, windows
from engine.exporting.graph import Graph, Tensor, Unsupported, Value, is_fixed

_RULES = layout.RULES | reductions.RULES | windows.RULES
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}


def translated(program: Any, name: str, given: jax.ShapeDtypeStruct) -> tuple[Graph, Tensor]:
    """Of a function from one array, whose first length is free, to another."""
    traced, graph = jax.make_jaxpr(program)(given), Graph(name, given.shape, given.dtype)
    [result] = _called(graph, traced, [graph.input])
    return graph, graph.arranged(graph.whole(result, traced.out_avals[0].shape))


def _called(graph: Graph, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    given = [*map(_constant, constants), *arguments]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def value(atom: Any) -> Value:
        return _constant(atom.val, atom.aval.dtype) if hasattr(atom, "val") else known[atom]

    for equation in _needed(jaxpr):
        try:
            results = _applied(graph, equation, list(map(value, equation.invars)))
        except Unsupported as use:
            what = f"{equation.primitive.name} {use}".strip()
            raise UserError(
                f"The model uses JAX's primitive {what}, which patchjet cannot write as ONNX. "
                "Do without it, or export with --format=stablehlo."
            ) from None
        listed = results if isinstance(results, list) else [results]
        known.update(zip(equation.outvars, listed, strict=True))
    return list(map(value, jaxpr.outvars))


def _needed(jaxpr: Any) -> list[Any]:
    wanted, kept = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]


def _constant(value: Any, dtype: Any = None) -> Any:
    """Keys stay as they are: only other constants can be computed from them."""
    if jax.dtypes.issubdtype(dtype := dtype or value.dtype, jax.dtypes.prng_key):
        return value
    return np.asarray(value, dtype)


def _applied(graph: Graph, equation: Any, values: list[Value]) -> Any:
    name, params = equation.primitive.name, equation.params
    shapes, result = [atom.aval.shape for atom in equation.invars], equation.outvars[0].aval
    constant = not any(isinstance(x, Tensor) for x in values)
    if name == "jit" and params["name"] == "patchjet_layer_norm" and not constant:
        return reductions.layer_norm(graph, *map(graph.whole, values, shapes))
    if name in _CALLS:
        return _called(graph, params.get("jaxpr") or params["call_jaxpr"], values)
    if name == "cond" and isinstance(values[0], np.ndarray):
        return _called(graph, params["branches"][int(values[0])], values[1:])
    if name in (*elementwise.UNCHANGING, "device_put", "optimization_barrier"):
        return values
    if name == "broadcast_in_dim":
        return layout.broadcast(graph, values[0], result.shape, params["broadcast_dimensions"])
    if name == "transpose":
        return graph.transposed(values[0], params["permutation"])
    if name == "dim_as_value":
        length = graph.add("Cast", graph.lengths((params["dim"],)), to=TensorProto.INT32)
        return Tensor(graph.reshaped(length, ()), (), np.dtype(np.int32), ())
    if name in elementwise.NAMES:
        if constant:
            return _computed(equation, np.broadcast_arrays(*map(np.asarray, values)))
        if jnp.issubdtype(result.dtype, jnp.floating) and result.dtype != np.float32:
            raise Unsupported(f"in {result.dtype}")
        return elementwise.translated(graph, name, values, result.dtype, **params)
    values = list(map(graph.whole, values, shapes))
    if constant and all(is_fixed(x.aval.shape) for x in (*equation.invars, *equation.outvars)):
        return _computed(equation, values)
    if name == "scan":
        return _unrolled(graph, equation, values)
    if name not in _RULES:
        raise Unsupported
    return _RULES[name](graph, *values, **params)


def _computed(equation: Any, values: Sequence[Any]) -> Any:
    return jax.tree.map(_constant, equation.primitive.bind(*values, **equation.params))


def _unrolled(graph: Graph, equation: Any, values: list[Value]) -> list[Value]:
    params = equation.params
    if not is_fixed((params["length"],)):
        raise Unsupported("over the batch")
    body = params["jaxpr"]
    inner = getattr(body, "jaxpr", body)
    # What is scanned over, or stacked, has one axis more outside the loop than inside it.
    scanned = sum(
        a.aval.ndim > b.aval.ndim for a, b in zip(equation.invars, inner.invars, strict=True)
    )
    carried = sum(
        a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, inner.outvars, strict=True)
    )
    fixed = len(values) - scanned - carried
    carry, steps = values[fixed : fixed + carried], {}
    columns = [
        list(map(np.asarray, x)) if isinstance(x, np.ndarray) else layout.unstack(graph, x, axis=0)
        for x in values[fixed + carried :]
    ]
    for step in range(params["length"])[:: -1 if params["reverse"] else 1]:
        results = _called(graph, body, [*values[:fixed], *carry, *(x[step] for x in columns)])
        carry, shapes = results[:carried], (x.aval.shape for x in inner.outvars[carried:])
        steps[step] = list(map(graph.whole, results[carried:], shapes))
    stacks = zip(*(steps[step] for step in sorted(steps)), strict=True)
    return [*carry, *(layout.stack(graph, *own, axis=0) for own in stacks)]
