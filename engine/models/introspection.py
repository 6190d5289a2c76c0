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


def _watching(watch: Callable[[str, nn.Module, Array], Array]) -> Any:
    """Passes each layer's output through `watch(name, layer, output)`."""

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output, path = call(*args, **kwargs), context.module.path
        is_layer = context.method_name == "__call__" and len(path) > 1 and hasattr(output, "ndim")
        return watch("/".join(path[1:]), context.module, output) if is_layer else output

    return nn.intercept_methods(intercept)


def layer_table(model: Classifier) -> pd.DataFrame:
    """layer, output shape and weights, running statistics included, as Keras counts them."""
    rows = []

    def note(name: str, layer: nn.Module, output: Array) -> Array:
        held = (layer.variables.get(kind, {}) for kind in ("params", "batch_stats"))
        weights = sum(getattr(value, "size", 0) for own in held for value in own.values())
        if not isinstance(layer, layers.FeatureMap):
            rows.append((name, " x ".join(map(str, output.shape[1:])), weights))
        return output

    with _watching(note):
        model.shapes()
    return pd.DataFrame(rows, columns=["layer", "output", "weights"])


def explain(
    model: Classifier, variables: Variables, image: np.ndarray, target: int
) -> tuple[np.ndarray | None, dict[str, np.ndarray]]:
    """Grad-CAM (Selvaraju et al., 2017) for `target` from 0 to 1, and each convolution's output."""
    spatial: dict[str, nn.Module] = {}  # in the order of the network

    def margin(nudges: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        outputs = {}

        def keep(name: str, layer: nn.Module, output: Array) -> Array:
            if output.ndim == 4:
                spatial[name], outputs[name] = layer, output[0]
            return output + nudges[name][None] if name in nudges else output

        with _watching(keep):
            logits = jnp.asarray(model.apply(variables, image[None]))[0]
        return model.targets.evidence(logits, target), outputs

    _, shapes = jax.eval_shape(margin, {})
    convolutions = [name for name, x in spatial.items() if isinstance(x, nn.Conv | layers.Conv)]
    if not convolutions:
        return None, {}
    last = model.network.feature_map(spatial)
    nudge = {last: np.zeros(shapes[last].shape, shapes[last].dtype)}
    gradients, outputs = jax.device_get(jax.jit(jax.grad(margin, has_aux=True))(nudge))
    outputs = {name: outputs[name].astype(np.float32) for name in spatial}
    heat = np.maximum(outputs[last] @ gradients[last].astype(np.float32).mean((0, 1)), 0)
    return heat / max(heat.max(), 1e-12), {name: outputs[name] for name in convolutions}
