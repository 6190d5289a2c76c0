"""The published weights that a run descends from, whether directly or through earlier runs."""

import functools
from dataclasses import dataclass
from pathlib import Path

from engine.errors import UserError
from engine.models.classifier import Variables
from engine.models.pretrained import origin
from engine.models.pretrained.origin import Origin, Stated
from engine.runs import folder, formats
from engine.runs.folder import Run


def of(run: Run) -> Origin | None:
    with formats.naming_damage(run.path / "config.json"):
        return Origin.from_json(run.origin) if run.origin else None


@dataclass(frozen=True)
class Start:
    """The settings that say which weights a run begins with."""

    pretrained: str
    stated: Stated
    model: str
    workdir: str

    def origin(self) -> Origin | None:
        """The run's own record comes first, so resuming needs neither the Hub nor the folder."""
        if not self.pretrained:
            return None
        begun = folder.begun(Path(self.workdir)) if self.workdir else None
        if begun and begun.settings["pretrained"] == self.pretrained:
            return of(begun)
        if folder.can_be_parent(source := Path(self.pretrained)):
            return of(folder.read(source))
        version = [path.stat().st_mtime_ns for path in (source, *source.glob("*")) if path.exists()]
        model = self.model if self.pretrained == "imagenet" else ""
        return _described(self.pretrained, self.stated, model, tuple(version))

    def weights(self, recorded: Origin | None = None) -> Variables:
        found, variables = origin.read(self.pretrained, self.stated, self.model)
        if recorded and found.sha256 != recorded.sha256:
            raise UserError(
                f"--pretrained={self.pretrained} has changed since {self.workdir} began. "
                "Choose another --workdir."
            )
        return {kind: {"network": tree} for kind, tree in variables.items()}


@functools.cache
def _described(source: str, stated: Stated, model: str, version: object) -> Origin:
    """Without the weights, which may be gigabytes."""
    return origin.read(source, stated, model)[0]
