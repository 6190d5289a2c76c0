"""Predicting with a run, with a sweep's runs as an ensemble, or with several of either."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from engine import assembly, recipes
from engine.config import Config
from engine.errors import UserError, some
from engine.evaluation import familiarity
from engine.evaluation.calibration import Calibration
from engine.evaluation.predictions import Decision, blended
from engine.evaluation.scored import THRESHOLD, Scored, pooled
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


Workdir = str | os.PathLike | Sequence[str | os.PathLike]


def load(
    workdir: Workdir, config: str = "", threshold: float | str | None = None, **changes: Any
) -> "Model | Blend":
    """A run folder never supplies code, so a run with its own model needs its `config` file again.

    `changes` are settings that do not touch the weights, such as views or target_recall.
    """
    paths, given = ensemble.listed(workdir), _probability(threshold)
    files = config.split(",") if len(paths) > 1 and "," in config else [config] * len(paths)
    if not paths or len(files) != len(paths):
        raise UserError("Name the runs in --workdir, and in --config one file or one for each.")
    recall = Config(target_recall=changes.pop("target_recall", 0)).target_recall
    if recall and given is not None:
        raise UserError("Give --threshold or --target_recall, not both.")
    members = []
    for path, file in zip(paths, files, strict=True):
        stored = ensemble.read(path)
        if recall or given is not None:
            stored = replace(stored, decision=replace(stored.decision, threshold=None))
        if recall:
            stored = replace(stored, choices=[*stored.choices, THRESHOLD])
        members.append(Model(stored, file, changes))
    model = members[0] if len(members) == 1 else Blend(members)
    if recall or given is not None:
        model.decision, model.threshold_given = _operating(model, given, recall), not recall
    return model


def _probability(threshold: float | str | None) -> float | None:
    if threshold in (None, ""):
        return None
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= (number := float(str(threshold))) <= 1:
            return number
    raise UserError(f"--threshold must be a probability from 0 to 1, not {threshold}.")


def _operating(model: "Model | Blend", given: float | None, recall: float) -> Decision:
    """A recall is reached on the validation predictions that training stored, and on no others."""
    if not model.decision.needs_threshold(1, True):
        flag = "--target_recall" if recall else "--threshold"
        raise UserError(f"{flag} needs --positive_class: one of {some(model.classes, 10)}.")
    for member in model.members if recall else ():
        if member.config.views != (views := member.runs[0].settings["views"]):
            raise UserError(f"--target_recall needs --views={views}, as in validation.")
    if recall:
        return model.decision.fitted(model.held_out().table, recall)
    return replace(model.decision, threshold=given)


def _cautioned(table: pd.DataFrame, progress: Progress) -> pd.DataFrame:
    for sentence in familiarity.caution(np.sum(table.get(familiarity.COLUMN, 0)), len(table)):
        progress(Note(sentence))
    return table


class Model:
    threshold_given = False  # by the user, so that validation did not choose it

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
            **dict.fromkeys(("annotations", "unannotated"), ""),  # and have other regions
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
        by_input = Calibration() if kind.by_verdict else self.decision.calibration
        members = [weights.read(run.path) for run in self.runs]
        familiar = weights.read_familiar([run.path for run in self.runs])
        self.scorer = Scorer(network, members, self.config.views, by_input, familiar)

    @property
    def members(self) -> list["Model"]:
        return [self]

    def held_out(self) -> Scored:
        """The validation predictions that training stored."""
        rule = self.config.verdict if self.inputs().by_verdict else self.stored.verdict
        return replace(self.stored, decision=self.decision, verdict=rule).held_out()

    def inputs(self, data: str | os.PathLike = "") -> Inputs:
        return assembly.inputs(self.config.replace(data=data), self.features)

    def _decision(self, decision: Decision, asked: str | None) -> Decision:
        if self.inputs().by_verdict and self.config.verdict != self.stored.verdict:
            # The threshold and the calibration were for the other rule.
            decision = replace(decision, threshold=None, calibration=Calibration())
        if decision.calibration and not self.config.calibrate:
            if decision.threshold is not None:
                raise UserError(
                    "This model's threshold is for calibrated probabilities. "
                    "With --calibrate=false, give --threshold or --target_recall."
                )
            decision = replace(decision, calibration=Calibration())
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
        alone, if the data has one. `unfamiliar` marks images that lie far from the training data.
        """
        return _cautioned(self.table(inputs, progress, maps, submission), progress)

    def table(
        self, inputs: Any, progress: Progress, maps: Path | None, submission: bool
    ) -> pd.DataFrame:
        named = isinstance(inputs, str | os.PathLike)
        kind = self.inputs(inputs if named else "")
        found = kind.find() if named else kind.given(inputs)
        if isinstance(found, np.ndarray):
            ids = pd.DataFrame({"id": np.arange(len(found)).astype(str)})
            scores, marks = self.scorer.marked([found], len(found))
            if kind.by_verdict:  # a tile's scores are its verdict too
                scores = self.decision.calibration(scores)
            table = self.decision.table(ids, scores)
            return table.assign(**{familiarity.COLUMN: marks}) if self.scorer.familiar else table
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


class Blend:
    """Any models of the same classes. Each reads an example its own way, and they are averaged."""

    threshold_given = False

    def __init__(self, members: list[Model]) -> None:
        self.members, first = members, members[0]
        self.classes, self.features, self.inputs = first.classes, first.features, first.inputs
        self.decision = blended([member.decision for member in members])

    def held_out(self) -> Scored:
        parts = []
        for member in self.members:  # an id may name another image in another run's data
            own, known = member.held_out(), pd.concat(run.examples() for run in member.runs)
            content = known.groupby("id")["fingerprint"].first().astype(str)
            ids = own.table["id"] + own.table["id"].map(content)
            parts.append(replace(own, table=own.table.assign(id=ids)))
        return pooled(parts).under(self.decision)

    def predict(
        self,
        inputs: Any,
        progress: Progress = quiet,
        maps: Path | None = None,
        submission: bool = False,
    ) -> pd.DataFrame:
        """As `Model.predict`. Each member's tile scores go to a numbered folder below `maps`."""
        tables = [
            member.table(inputs, progress, maps and maps / str(number), submission)
            for number, member in enumerate(self.members, 1)
        ]
        if not all(own["id"].equals(tables[0]["id"]) for own in tables):
            raise UserError("The runs of --workdir find different examples in this data.")
        mean = np.mean([own[self.decision.columns] for own in tables], axis=0)
        table = self.decision.table(tables[0][["id"]], mean)
        table = _cautioned(table.assign(**familiarity.agreed(tables, table["id"])), progress)
        problems = [own["problem"] for own in tables if "problem" in own]
        return table.assign(problem=pd.concat(problems, axis=1).max(axis=1)) if problems else table
