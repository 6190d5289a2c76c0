"""A tree's small arrays side by side, so that a GPU updates them in one launch and not one each."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

_SMALL = 8192  # values


def packed(tree: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The packed form, and the way back from any like it."""
    leaves, structure = jax.tree.flatten(tree)
    small = [leaf.size <= _SMALL and leaf.dtype == jnp.float32 and leaf.ndim < 3 for leaf in leaves]
    vector, unravel = ravel_pytree([leaf for leaf, s in zip(leaves, small, strict=True) if s])

    def unpacked(parts: Any) -> Any:
        sources = iter(parts[0]), iter(unravel(parts[1]))
        return jax.tree.unflatten(structure, [next(sources[s]) for s in small])

    return ([leaf for leaf, s in zip(leaves, small, strict=True) if not s], vector), unpacked
