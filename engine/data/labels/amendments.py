"""What is done to the labels of any source: reading findings, --classes and --skip_missing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from engine.data import files
from engine.data.labels import classes, columns, findings, names
from engine.data.labels.findings import PRESENT, UNKNOWN
from engine.errors import UserError, some

DROPPED, ABSENT_FILES = "classes dropped by --classes", "rows without a file (--skip_missing)"
_RENAMING = r"([^=]+)=([^=,|]*)(?:,|$)"


@dataclass(frozen=True)
class Amendments:
    label_columns: str
    classes: str
    skip_missing: bool

    def __call__(self, index: pd.DataFrame, strict: bool) -> pd.DataFrame:
        """Unless `strict`, --classes may name classes that the data does not have."""
        if named := self._findings_in(index):
            index = self._as_findings(index, named, strict)
        elif self.classes:
            own = list(filter(None, index["label"].unique()))
            renamed = index["label"].map(self._renaming(own, strict)).fillna("")
            index = _relabelled(index, renamed, DROPPED)
        if self.skip_missing and "kind" in index:
            present = index["label"].where(index["kind"] != files.MISSING, "")
            index = _relabelled(index, present, ABSENT_FILES)
        return index

    def _findings_in(self, index: pd.DataFrame) -> Sequence[str]:
        if declared := findings.of(index) or findings.listed(self.label_columns, ","):
            known = set(map(names.folded, declared))
            others = [n for n in findings.mentioned(index["label"]) if names.folded(n) not in known]
            if others:
                raise UserError(f"The labels name {some(others)}, which --label_columns does not.")
            return declared
        joined = any("|" in label for label in index["label"].unique())
        return classes.ordered(findings.mentioned(index["label"])) if joined else ()

    def _as_findings(self, index: pd.DataFrame, own: Sequence[str], strict: bool) -> pd.DataFrame:
        cells, renaming = findings.cells(index["label"], own), self._renaming(own, strict)
        kept = findings.listed("|".join(renaming.values()))
        if not kept:
            raise UserError("--classes leaves no finding.")
        merged = np.empty((len(index), len(kept)), np.int8)
        for place, name in enumerate(kept):
            parts = cells[:, [renaming[theirs] == name for theirs in own]]
            merged[:, place] = np.where((parts == PRESENT).any(1), PRESENT, parts.min(1))
        merged[index["label"] == ""] = UNKNOWN
        index = _relabelled(index, findings.texts(merged, kept), columns.UNCERTAIN)
        return index.assign(**{findings.COLUMN: "|".join(kept)})

    def _renaming(self, own: Sequence[str], strict: bool) -> dict[str, str]:
        """The new name of each of the data's `own`, or "" to drop it."""
        if not re.fullmatch(f"({_RENAMING})*", self.classes):
            raise UserError(
                f"--classes={self.classes} should read THEIRS=OURS,THEIRS=OURS. "
                "An empty OURS drops the class."
            )
        asked: dict[str, str] = {}
        for theirs, ours in re.findall(_RENAMING, self.classes):
            theirs, ours = theirs.strip(), ours.strip()
            if asked.setdefault(names.folded(theirs), ours) != ours:
                raise UserError(f"--classes gives {theirs} two names.")
            if strict and names.folded(theirs) not in map(names.folded, own):
                raise UserError(f"--classes names {theirs}, but the data has {some(own, 20)}.")
        renamed = np.array([asked.get(names.folded(name), name) for name in own], object)
        return dict(zip(own, names.merged(renamed), strict=True))


def _relabelled(index: pd.DataFrame, labels: pd.Series | np.ndarray, why: str) -> pd.DataFrame:
    """`why` explains those that lose their label."""
    reasons = index["left_out"].where(index["label"] == "", why).where(labels == "", "")
    return index.assign(label=labels, left_out=reasons)
