"""Predicting with a run, or with a sweep's runs as an ensemble."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from engine import assembly, recipes
from engine.errors import UserError, some
from engine.evaluation.predictions import Decision
from engine.inputs.kind import Inputs, Judge
from engine.progress import Note, Progress, quiet
from engine.runs import ensemble, origins, weights
from engine.runs.ensemble import Ensemble
from engine.training import devices
from engine.training.scoring import Scorer

_LABELS = {"label_column", "label_columns", "label_folder"}
NO_VERDICT = (
    "This model was trained on patches, and any large slide has a few that look positive, so it "
    "gives a slide no class unless --verdict names a rule: mean, top or max."
)


def load(workdir: str | os.PathLike, config: str = "", **changes: Any) -> "Model":
    """A run folder never supplies code, so a run with its own model needs its `config` file again.

    `changes` are settings that do not touch the weights, such as views or cache_dir.
    """
    return Model(ensemble.read(Path(workdir)), config, changes)


class Model:
    def __init__(self, stored: Ensemble, config_file: str, changes: dict[str, Any]) -> None:
        self.stored, self.runs, first = stored, stored.runs, stored.runs[0]
        self.features, self.classes = tuple(first.features), tuple(first.classes)
        trained = recipes.of(first)
        if first.own_model and not config_file:
            name = recipes.split(trained.config)[0]
            raise UserError(f"{first.path} has a model of its own. Name its file: --config={name}")
        kind = assembly.inputs(trained, self.features)
        finder = trained.config if recipes.is_built_in(trained.config) else kind.recipe
        fresh: dict[str, Any] = {
            "config": config_file or finder,
            "cache_dir": "",
            "precision": "float32" if trained.precision == "float32" else "auto",
            "image_microns_per_pixel": 0,  # new images may come from another scanner
            "verdict": stored.verdict,
        }
        if changes.keys() & _LABELS:  # other data may keep its labels elsewhere
            fresh |= dict.fromkeys(_LABELS, "")
        self.config = trained.replace(**fresh | changes)
        if kind.by_verdict and self.config.verdict == "auto":
            self.config = self.config.replace(verdict=stored.verdict)
        self.decision = self._decision(stored.decision, changes.get("positive_class"))
        devices.prepare()
        builder = recipes.builder(self.config) if first.own_model else None
        if first.own_model and not builder:
            raise UserError(f"{config_file} has no build_model, which {first.path} needs.")
        network = assembly.classifier(self.config, kind, first.targets, builder, origins.of(first))
        self.scorer = Scorer(network, [weights.read(r.path) for r in self.runs], self.config.views)

    def inputs(self, data: str | os.PathLike = "") -> Inputs:
        return assembly.inputs(self.config.replace(data=data), self.features)

    def _decision(self, decision: Decision, asked: str | None) -> Decision:
        if self.inputs().by_verdict and self.config.verdict != self.stored.verdict:
            decision = replace(decision, threshold=None)  # it was for the other rule
        positive = decision.about(asked).positive if asked else decision.positive
        if positive != decision.positive and decision.threshold is not None:
            raise UserError(
                f"This model's threshold is for the class {decision.positive}, "
                "so --positive_class cannot change."
            )
        return replace(decision, positive=positive)

    def predict(
        self,
        inputs: Any,
        progress: Progress = quiet,
        maps: Path | None = None,
        submission: bool = False,
    ) -> pd.DataFrame:
        """id, prediction and p_<class> for each input, and `problem` if any could not be read.

        `inputs` is what --data takes, a list of image paths, an array, or Pillow images,
        or, for a table's model, a DataFrame, a dict or an array [N, features].
        Tile scores of large images are written below `maps`. A `submission` is of the test split
        alone, if the data has one.
        """
        named = isinstance(inputs, str | os.PathLike)
        kind = self.inputs(inputs if named else "")
        found = kind.find() if named else kind.given(inputs)
        if isinstance(found, np.ndarray):
            ids = pd.DataFrame({"id": np.arange(len(found)).astype(str)})
            return self.decision.table(ids, self.scorer([found], len(found)))
        if submission and named and (found["split"] == "test").any():
            found = found[found["split"] == "test"]
        probabilities, facts = kind.score(found, Judge(self.scorer, self.decision, progress, maps))
        if facts["problem"].str.contains("--image_microns_per_pixel").all():
            raise UserError(f"{some(found['id'])} {facts['problem'][0]}.")
        if (np.isnan(probabilities[:, 0]) & (facts["problem"] == "")).any():
            progress(Note(NO_VERDICT))
        unsaid = ["digest", "fingerprint", "patient_hash"]
        unsaid += ["problem"] * bool((facts["problem"] == "").all())
        facts = facts.drop(columns=unsaid, errors="ignore")
        return self.decision.table(found[["id"]], probabilities).join(facts)
