"""Looking inside any network, a user's own too: its layers, feature maps and Grad-CAM."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from engine.models import layers
from engine.models.classifier import Classifier, Variables

_CONVOLUTIONS = (nn.Conv, layers.Conv)


def _watching(watch: Callable[[str, nn.Module, Array], Array]) -> Any:
    """Passes each layer's output through `watch(name, layer, output)`."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output, path = call(*args, **kwargs), context.module.path
        is_layer = context.method_name == "__call__" and len(path) > 1 and hasattr(output, "ndim")
        return watch("/".join(path[1:]), context.module, output) if is_layer else output

    return nn.intercept_methods(intercept)


def layer_table(model: Classifier, shape: tuple[int, ...]) -> pd.DataFrame:
    """layer, output shape and weights, running statistics included, as Keras counts them."""
    rows = []

    def note(name: str, layer: nn.Module, output: Array) -> Array:
        held = [
            v for kind in ("params", "batch_stats") for v in layer.variables.get(kind, {}).values()
        ]
        weights = sum(value.size for value in held if hasattr(value, "size"))
        if not isinstance(layer, layers.Features):
            rows.append((name, " x ".join(map(str, output.shape[1:])), weights))
        return output

    with _watching(note):
        jax.eval_shape(lambda: model.init(jax.random.key(0), jnp.zeros((1, *shape)), False))
    return pd.DataFrame(rows, columns=["layer", "output", "weights"])


def explain(
    model: Classifier, variables: Variables, image: np.ndarray, target: int
) -> tuple[np.ndarray | None, dict[str, np.ndarray]]:
    """Grad-CAM for class `target` from 0 to 1, and each convolution's output.

    Grad-CAM (Selvaraju et al., 2017) is taken at the last layer that still has rows and columns.
    """
    spatial: dict[str, bool] = {}  # in the order of the network; whether each is a convolution

    def margin(nudges: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        outputs = {}

        def keep(name: str, layer: nn.Module, output: Array) -> Array:
            if output.ndim == 4:
                spatial[name], outputs[name] = isinstance(layer, _CONVOLUTIONS), output[0]
            return output + nudges[name][None] if name in nudges else output

        with _watching(keep):
            logits = jnp.asarray(model.apply(variables, image[None], False))[0]
        return logits[target] - logits.mean(), outputs

    _, shapes = jax.eval_shape(margin, {})
    if not any(spatial.values()):
        return None, {}
    last = list(spatial)[-1]
    nudge = {last: np.zeros(shapes[last].shape, shapes[last].dtype)}
    gradients, outputs = jax.device_get(jax.jit(jax.grad(margin, has_aux=True))(nudge))
    outputs = {name: outputs[name].astype(np.float32) for name in spatial}
    heat = np.maximum(outputs[last] @ gradients[last].astype(np.float32).mean((0, 1)), 0)
    return heat / max(heat.max(), 1e-12), {name: outputs[name] for name in spatial if spatial[name]}
