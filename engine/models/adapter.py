"""A user's own Flax module as a network. It declares nothing, so its layers' names are read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from engine.errors import UserError
from engine.models.groups import Groups
from engine.models.layers import Mode, by_example, stage_of


@dataclass(frozen=True)
class Adapted:
    """`module(x, train)`, with BatchNorm, dropout and precision that behave as ours do."""

    module: nn.Module
    output = "output"
    has_features = False

    def __call__(self, x: Array, mode: Mode) -> Array:
        if mode.remat:
            raise UserError("--remat is for patchjet's networks. Use nn.remat in your own.")
        with nn.intercept_methods(functools.partial(self._adapt, mode, x.dtype)):
            return self.module.copy(name="network")(x, mode.keys is not None)

    def is_hidden(self, path: tuple[str, ...]) -> bool:
        return self.output not in "/".join(path)

    def layers_of(self, stages: int, traced: Callable[["Adapted"], list[str]]) -> list[str]:
        return [name for name in traced(self) if stage_of(name) < stages]

    def feature_map(self, spatial: dict[str, nn.Module]) -> str:
        return list(spatial)[-1]

    def _adapt(
        self, mode: Mode, dtype: Any, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
    ) -> Any:
        layer, keys = context.module, mode.keys
        change = functools.partial(object.__setattr__, layer)  # on this call's own copy
        if context.method_name != "__call__" or len(layer.path) < 2:
            return call(*args, **kwargs)
        # Left to themselves, Flax's layers compute in the type of their float32 weights.
        unset = getattr(layer, "dtype", 0) is None and layer.path[1] != self.output
        if unset and dtype != jnp.float32:
            change("dtype", dtype)
        if keys is None:
            return call(*args, **kwargs)
        if isinstance(layer, nn.BatchNorm):
            change("axis_name", mode.groups and mode.groups.axis)
            if stage_of(layer.path[1]) < mode.frozen:
                change("use_running_average", True)
                args, kwargs = args[:1], kwargs | {"use_running_average": None}
            elif mode.groups and mode.groups.seating.padded:
                return _without_empty_places(mode.groups, layer, call, *args, **kwargs)
        elif isinstance(layer, nn.Dropout):
            x, *rest = args
            return by_example(lambda key, x: call(x, *rest, **kwargs, rng=key), layer, keys, x)
        elif isinstance(layer, nn.MultiHeadDotProductAttention) and layer.dropout_rate:
            if getattr(layer.attention_fn, "func", None) is not _attend:  # a layer may be reused
                attend = functools.partial(_attend, layer.attention_fn, layer, keys)
                change("attention_fn", functools.update_wrapper(attend, layer.attention_fn))
            kwargs = kwargs | {"dropout_rng": keys[0]}  # only so that Flax asks for none
        return call(*args, **kwargs)


def _without_empty_places(
    groups: Groups,
    layer: nn.BatchNorm,
    call: Callable[..., Array],
    x: Array,
    use_running_average: bool | None = None,
    mask: Array | None = None,
) -> Array:
    """Flax would count all devices alike, so it is handed the statistics as its running ones."""
    if nn.merge_param("use_running_average", layer.use_running_average, use_running_average):
        return call(x, use_running_average)
    real = jnp.repeat(groups.lanes >= 0, len(x) // groups.seating.places)
    counted = lax.broadcast_in_dim(real, x.shape, [0]) & (True if mask is None else mask)
    over = tuple(np.delete(range(x.ndim), np.array(layer.axis)).tolist())
    sums = [(x.astype(jnp.float32) ** power).sum(over, where=counted) for power in range(3)]
    count, total, squares = lax.psum(sums, groups.axis)
    seen = {"mean": total / count, "var": jnp.maximum(squares / count - (total / count) ** 2, 0)}
    before: dict[str, Array] = {name: layer.get_variable("batch_stats", name) for name in seen}
    for name, value in seen.items():
        layer.put_variable("batch_stats", name, value)
    object.__setattr__(layer, "use_running_average", None)
    y = call(x, True)
    for name, value in seen.items():
        layer.put_variable("batch_stats", name, value + layer.momentum * (before[name] - value))
    return y


def _attend(
    attention: Callable[..., Array], layer: nn.Module, keys: Array, *qkv: Array, **options: Any
) -> Array:
    """Attention on [N, ..., length, heads, depth], with each example's own dropout."""
    *batch, queries, heads, _ = qkv[0].shape
    mask = True if options.get("mask") is None else options["mask"]
    masks = jnp.broadcast_to(mask, (*batch, heads, queries, qkv[1].shape[-3]))

    def one(key: Array, mask: Array, *qkv: Array) -> Array:
        own = {"mask": mask, "dropout_rng": key}
        return attention(*qkv, **{name: own.get(name, given) for name, given in options.items()})

    return by_example(one, layer, keys, masks, *qkv)
