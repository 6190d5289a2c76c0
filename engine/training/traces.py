"""Traced programs on disk. JAX caches what it compiles, but would trace it anew in each process."""

import contextlib
import functools
import importlib.metadata
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import xxhash
from jax.sharding import NamedSharding

from engine import host
from engine.errors import UserError


def kept(
    program: Callable[..., Any], identity: object, given: Sequence[NamedSharding], like: Any
) -> Callable[..., Any]:
    """`program`, for use inside a jit. The repr of `identity` must show all that it depends on.

    `given` has the sharding of each argument, and `like(*arguments)` the structure of the result.
    """

    @functools.wraps(program)
    def traced(*arguments: Any) -> Any:
        likenesses = [_likeness(*pair) for pair in zip(arguments, given, strict=True)]
        blanks, tree = jax.tree.flatten(likenesses)
        platform = given[0].mesh.devices.flat[0].platform.replace("gpu", "cuda")
        text = repr((identity, likenesses, platform, jax.config.values, _code()))
        key = xxhash.xxh3_128_hexdigest(re.sub(r" at 0x\w+", "", text).encode())

        def flat(*leaves: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(program(*jax.tree.unflatten(tree, leaves)))

        def export() -> Any:
            return jax.export.export(jax.jit(flat), platforms=[platform])(*blanks)

        placed = jax.lax.with_sharding_constraint(arguments, tuple(given))
        results = _stored(f"{key}.trace", export).call(*jax.tree.leaves(placed))
        return jax.tree.unflatten(jax.tree.structure(like(*arguments)), results)

    return traced


def _likeness(tree: Any, sharding: NamedSharding) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def _stored(name: str, export: Callable[[], Any]) -> Any:
    """A file is the digest of its content and then that content, so damage only costs time."""
    with contextlib.suppress(OSError, UserError):
        content = (host.cache_folder("", "compiled") / name).read_bytes()
        if content[:16] == xxhash.xxh3_128_digest(content[16:]):
            return jax.export.deserialize(bytearray(content[16:]))
    content = export().serialize()
    with contextlib.suppress(OSError, UserError):
        path = host.cache_folder("", "compiled") / name
        path.write_bytes(xxhash.xxh3_128_digest(content) + content)
    return jax.export.deserialize(content)  # so that later processes compile the same text


@functools.cache
def _code() -> tuple[str, ...]:
    return host.code_digest(), *map(importlib.metadata.version, ("jax", "jaxlib", "flax", "optax"))
