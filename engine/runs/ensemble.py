"""The runs that predict together: one run, or the folds and seeds of a sweep's best setting."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import storage
from engine.errors import UserError
from engine.evaluation.predictions import Decision
from engine.evaluation.scored import Scored, pooled
from engine.runs import folder, formats
from engine.runs.folder import Run


@dataclass(frozen=True)
class Ensemble:
    runs: Sequence[Run]
    decision: Decision
    verdict: str  # the rule over tiles
    choices: Sequence[str] = ()  # made on all their validation splits together

    def held_out(self, in_memory: Mapping[Path, dict[str, Scored]] | None = None) -> Scored:
        """Each example as the runs that held it out predicted it."""
        by_run = [(in_memory or {}).get(run.path) or run.held_out() for run in self.runs]
        if any(self.verdict not in by_rule for by_rule in by_run):
            raise UserError(f"Training stored no predictions under --verdict={self.verdict}.")
        parts = [by_rule[self.verdict].having_chosen(self.choices) for by_rule in by_run]
        return pooled(parts).calibrated(self.decision)

    def write(self, sweep: Path) -> None:
        best = {"best": [run.path.name for run in self.runs], "choices": self.choices}
        settled: dict[str, Any] = {"threshold": self.decision.threshold, "verdict": self.verdict}
        settled["calibration"] = self.decision.calibration.described()
        storage.write_json(sweep / "sweep.json", {"format": formats.FORMAT, **best, **settled})


def listed(workdir: str | os.PathLike | Sequence[str | os.PathLike]) -> list[Path]:
    """The folders in A,B. A name may have commas of its own, as those of a sweep's runs do."""
    if not isinstance(workdir, str | os.PathLike):
        return list(map(Path, workdir))
    pieces, paths = os.fspath(workdir).split(","), []
    while pieces:
        starts = (",".join(pieces[:count]) for count in range(len(pieces), 0, -1))
        whole = next(filter(os.path.isdir, starts), pieces[0])
        paths.append(Path(whole))
        pieces = pieces[whole.count(",") + 1 :]
    return paths


def read(path: Path) -> Ensemble:
    if not (path / "sweep.json").exists():
        run = folder.read(path)
        return Ensemble([run], run.decision, run.verdict)
    sweep = formats.sweep(path)
    if not sweep.get("best"):
        raise UserError(f"The sweep in {path} is unfinished. Run its command again to resume it.")
    with formats.naming_damage(path / "sweep.json"):
        runs = [folder.read(path / "runs" / Path(name).name) for name in sweep["best"]]
        return Ensemble(runs, runs[0].decision_in(sweep), sweep["verdict"], sweep["choices"])
