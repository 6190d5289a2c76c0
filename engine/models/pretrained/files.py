"""A published model's files, from the Hugging Face Hub, a folder or one file. None is ever run."""

import errno
import functools
import hashlib
import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import UserError

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


class Unavailable(UserError):
    """Neither in the Hub's cache nor to be had from it."""


@dataclass(frozen=True)
class Files:
    """`source` is hf:NAME, hf:NAME@REVISION, a folder, or a file of weights alone."""

    source: str

    @property
    def name(self) -> str:
        return self.source[3:] if self.on_hub else Path(self.source).absolute().name

    @property
    def on_hub(self) -> bool:
        return self.source.startswith("hf:")

    @property
    def is_one_file(self) -> bool:
        return Path(self.source).is_file()

    def refusal(self, problem: str) -> UserError:
        return UserError(f"--pretrained={self.source} {problem}")

    def settings(self, name: str, required: bool = False) -> dict[str, Any]:
        """A JSON file's content, or nothing if there is no such file."""
        path = self._require(name) if required else self._find(name)
        return self._parsed(path) if path else {}

    def weights(self) -> list[Path]:
        if self.is_one_file:
            return [Path(self.source)]
        path = self._require(*_WEIGHTS)
        if path.suffix != ".json":
            return [path]
        return [
            self._require(name) for name in sorted({*self._parsed(path)["weight_map"].values()})
        ]

    def checksum(self) -> str:
        """SHA-256 of the weights, as the Hub and sha256sum show it."""
        digest = hashlib.sha256()
        for path in self.weights():
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()

    def tensors(self) -> dict[str, np.ndarray]:
        """All of them, as float32."""
        found: dict[str, np.ndarray] = {}
        for path in self.weights():
            pickled = path.suffix in (".bin", ".pt", ".pth")
            found |= self._unpickled(path) if pickled else self._safetensors(path)
        return found

    def _safetensors(self, path: Path) -> dict[str, np.ndarray]:
        import ml_dtypes  # noqa: F401, teaches NumPy bfloat16
        import safetensors.numpy

        try:
            tensors = safetensors.numpy.load_file(path)
        except (OSError, safetensors.SafetensorError) as error:
            raise self.refusal(f"is damaged, or is not a safetensors file ({error}).") from None
        return {name: tensor.astype(np.float32, copy=False) for name, tensor in tensors.items()}

    def _unpickled(self, path: Path) -> dict[str, np.ndarray]:
        try:
            import torch
        except ImportError:
            raise self.refusal(f"has {path.name}, which needs PyTorch: pip install torch") from None
        try:
            tensors = torch.load(path, map_location="cpu", weights_only=True)
            return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, AttributeError):
            raise self.refusal(
                f"cannot be read safely: {path.name} is damaged, or holds more than named tensors. "
                "If you trust it, save the model's state_dict() as safetensors."
            ) from None

    def _parsed(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise self.refusal(f"has a damaged {path.name}: {error}") from None

    def _require(self, *names: str) -> Path:
        if path := self._find(*names):
            return path
        if self.on_hub:
            raise Unavailable(
                f"--pretrained={self.source} could not be downloaded. Check the name and the "
                "connection, and run `hf auth login` if the model is private. "
                f"Or bring {_WEIGHTS[0]} and the JSON files from "
                f"https://huggingface.co/{self.name} in a folder, and pass --pretrained=FOLDER."
            )
        if Path(self.source).is_dir():
            raise self.refusal(f"is neither a run nor a model's folder: it has no {names[0]}.")
        raise self.refusal("does not exist. Give hf:NAME, a folder, a file, imagenet or none.")

    def _find(self, *names: str) -> Path | None:
        """The first of these files that there is."""
        if not self.on_hub:
            return next((p for name in names if (p := Path(self.source, name)).is_file()), None)
        from huggingface_hub import errors, hf_hub_download

        repository, _, revision = self.name.partition("@")
        download: Any = functools.partial(hf_hub_download, repository, revision=revision or None)
        for cached in (True, False):  # a node without a network must not wait for one
            for name in names:
                try:
                    return Path(download(name, local_files_only=cached))
                except errors.GatedRepoError:
                    raise self.refusal(
                        f"is gated. Ask for access at https://huggingface.co/{repository}, then "
                        "run `hf auth login` or set HF_TOKEN."
                    ) from None
                except errors.HFValidationError:
                    raise self.refusal("is not a name like hf:facebook/dinov2-small.") from None
                except Exception as error:  # each of the Hub's transports has errors of its own
                    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EACCES, errno.EROFS):
                        raise self.refusal(f"cannot be stored: {error}. Set HF_HOME.") from None
        return None
