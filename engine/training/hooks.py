"""A config file's own loss and augmentation. JAX is imported on use: listing data needs none."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xxhash

from engine.errors import UserError


@dataclass(frozen=True)
class Hooks:
    """Each is a function of one example, so that neither batches nor devices change its result."""

    example_loss: Callable[..., Any] | None = None
    augment_example: Callable[..., Any] | None = None

    def digests(self) -> dict[str, str]:
        """Of their source, by which a resumed run knows them."""
        try:
            sources = {name: inspect.getsource(hook) for name, hook in vars(self).items() if hook}
        except (TypeError, OSError):
            raise UserError("Write example_loss and augment_example with def.") from None
        return {name: xxhash.xxh3_64_hexdigest(text.encode()) for name, text in sources.items()}

    @property
    def loss(self) -> Any:
        """As `Targets.loss` takes it."""
        return self.example_loss and self._loss

    def _loss(self, logits: Any, wanted: Any, shape: tuple[int, ...]) -> Any:
        return self._mapped("example_loss", shape, logits, wanted)

    def augmented(self, keys: Any, inputs: Any) -> Any:
        import jax

        if not self.augment_example:
            return inputs
        keys = jax.vmap(lambda key: jax.random.fold_in(key, 2**31 - 1))(keys)  # used by no other
        return self._mapped("augment_example", inputs.shape[1:], keys, inputs.astype("float32"))

    def _mapped(self, name: str, shape: tuple[int, ...], *batches: Any) -> Any:
        import jax

        try:
            result = jax.vmap(getattr(self, name))(*batches)
            given = result.shape[1:]
        except Exception as error:  # the user's code may raise anything
            raise UserError(f"{name} failed: {type(error).__name__}: {str(error)[:400]}") from None
        if given != shape:
            raise UserError(f"{name} must return the shape {list(shape)}, not {list(given)}.")
        return result
