"""Where training starts: sizes that suit the data, and fresh or pretrained weights."""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from flax import traverse_util

from engine.config import Config
from engine.data import inputs
from engine.errors import UserError, some
from engine.models.classifier import Classifier, Variables
from engine.training import optimizers
from engine.training.step import Method, hidden_dense_kernels

SIZED = ("batch_size", "epochs", "width", "learning_rate")
_SAMPLE_IMAGES = 256  # from which whitening and stain targets are fitted


def sized(config: Config, examples: int) -> Config:
    """Fills in what was left at 0. Only the data counts, so any machine trains the same model."""
    batch_size = config.batch_size or int(np.clip(2 ** round(math.log2(examples / 256)), 16, 512))
    scale = examples / 20_000
    return config.replace(
        batch_size=batch_size,
        epochs=config.epochs or int(np.clip(round(10 * scale**-0.6), 10, 60)),
        width=config.width or 8 * int(np.clip(round(2 * scale**0.5), 2, 6)),
        learning_rate=config.learning_rate or optimizers.USUAL_RATES[config.optimizer],
    )


def fresh_variables(
    method: Method, config: Config, source: inputs.Inputs, rows: np.ndarray
) -> Variables:
    """Random weights, and scaling fitted on the training `rows`."""
    if len(source.shape) == 1:
        if config.drop_features >= source.shape[0]:
            raise UserError(f"--drop_features must be less than the {source.shape[0]} features.")
        sample = inputs.read(source, rows)
        sample[:, : config.drop_features] = 0  # constant features are ignored from then on
    else:
        sample = inputs.read(
            source, rows[np.linspace(0, len(rows) - 1, _SAMPLE_IMAGES).astype(int)]
        )
    try:
        variables = jax.device_get(_initialiser(method.model)(np.int32(config.seed), sample))
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"--model={config.model} cannot take inputs of shape {list(source.shape)}: "
            f"{str(error)[:200]}"
        ) from None
    trained = method.trained(variables)
    if config.freeze and len(trained) == len(variables["params"]["network"]):
        raise UserError("--freeze needs layers whose names begin with stage0_, stage1_ and so on.")
    if config.l2 and not hidden_dense_kernels(trained):
        raise UserError(
            f"--l2 acts on hidden dense layers, and {config.model} has none. Use --weight_decay."
        )
    return variables


@functools.cache
def _initialiser(model: Classifier) -> Callable[..., Variables]:
    def initialise(seed: jax.Array, sample: jax.Array) -> Variables:
        key = jax.random.key(seed, impl="rbg")  # compiles in a quarter of the default's time
        return dict(model.init(key, sample, False))

    return jax.jit(initialise)


def with_pretrained(
    fresh: Variables, pretrained: Variables, source: str, keep_head: bool
) -> Variables:
    """`pretrained` wherever the network has a place for it. Its later stages may be left over."""
    wanted, offered = (traverse_util.flatten_dict(tree) for tree in (fresh, pretrained))
    taken = [path for path in wanted if path[1] == "network" and (keep_head or path[2] != "output")]
    if misfits := [p for p in taken if p not in offered or offered[p].shape != wanted[p].shape]:
        raise UserError(
            f"--pretrained={source} is another network: it has no fitting weights for "
            f"{some(dict.fromkeys(path[2] for path in misfits))}. Check --model and --width."
        )
    scaling = [
        p
        for p in wanted
        if p in offered and p[1] != "network" and offered[p].shape == wanted[p].shape
    ]
    return traverse_util.unflatten_dict(
        wanted | {p: offered[p].astype(np.float32) for p in taken + scaling}
    )
