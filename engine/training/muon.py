"""Muon (Jordan et al., 2024), as optax has it, but with many layers in each matrix product."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

_QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATIONS = 3  # five orthogonalise better, but train no better
_ADAMS_RMS = 0.2  # steps as large as Adam's, so that one rate serves both


class MuonState(NamedTuple):
    """Checkpoints hold these by position."""

    steps: Any
    momentum: Any
    quintic: Any


def muon(beta: float, dtype: str, free_padding: int) -> optax.GradientTransformation:
    """Nesterov momentum, orthogonalised in `dtype`. A kernel's last axis has its outputs."""

    def init(kernels: Any) -> MuonState:
        return MuonState(jnp.int32(0), optax.tree.zeros_like(kernels), jnp.array(_QUINTIC))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, MuonState]:
        steps = state.steps + 1
        momentum = optax.tree.update_moment(gradients, state.momentum, beta, 1)
        old, new = beta / (1 - beta ** (steps + 1)), (1 - beta) / (1 - beta**steps)
        ahead = jax.tree.map(lambda m, g: old * m + new * g, momentum, gradients)
        kernels, tree = jax.tree.flatten(ahead)
        moves = jax.tree.unflatten(tree, _orthogonalised(kernels, dtype, free_padding))
        return moves, MuonState(steps, momentum, state.quintic)

    return optax.GradientTransformation(init, update)


def _orthogonalised(kernels: list[Array], dtype: str, free_padding: int) -> list[Array]:
    """Rows and columns of zeros change nothing, so matrices of like size are stacked."""
    matrices = [kernel.reshape(-1, kernel.shape[-1]).astype(dtype) for kernel in kernels]
    tall = [x.T if len(x) < x.shape[1] else x for x in matrices]
    moves = {}
    for members in _alike([x.shape for x in tall], free_padding):
        most = np.max([tall[n].shape for n in members], 0)
        padded = [jnp.pad(tall[n], [(0, more) for more in most - tall[n].shape]) for n in members]
        for n, x in zip(members, _newton_schulz(jnp.stack(padded)), strict=True):
            rows, columns = tall[n].shape
            move = x[:rows, :columns].astype(jnp.float32) * (_ADAMS_RMS * math.sqrt(rows))
            moves[n] = (move if move.shape == matrices[n].shape else move.T).reshape(
                kernels[n].shape
            )
    return [moves[n] for n in range(len(kernels))]


def _alike(shapes: list[tuple[int, ...]], free_padding: int) -> list[list[int]]:
    """Positions in `shapes`, in stacks that need fewer than `free_padding` zeros each."""
    stacks: list[list[int]] = []
    for n in sorted(range(len(shapes)), key=lambda n: -math.prod(shapes[n])):
        for stack in stacks:
            sides = np.array([shapes[member] for member in (*stack, n)])
            if (sides.max(0).prod() - sides.prod(1)).sum() < free_padding:
                stack.append(n)
                break
        else:
            stacks.append([n])
    return stacks


def _newton_schulz(x: Array) -> Array:
    """Brings the singular values of [matrices, rows, fewer columns] near 1."""
    a, b, c = _QUINTIC
    norms = jnp.linalg.norm(x.astype(jnp.float32), axis=(1, 2), keepdims=True)
    x, identity = (x / (norms + 1e-8)).astype(x.dtype), jnp.eye(x.shape[2], dtype=x.dtype)[None]
    for _ in range(_ITERATIONS):
        gram = x.mT @ x
        x = x @ (a * identity + b * gram + c * (gram @ gram))
    return x
