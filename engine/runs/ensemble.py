"""The runs that predict together: one run, or the folds and seeds of a sweep's best setting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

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

    def held_out(self) -> Scored:
        """Each example as the runs that held it out predicted it."""
        parts = [run.held_out(self.choices)[self.verdict] for run in self.runs]
        return pooled(parts).under(self.decision)

    def write(self, sweep: Path) -> None:
        best = {"best": [run.path.name for run in self.runs], "choices": self.choices}
        settled = {"threshold": self.decision.threshold, "verdict": self.verdict}
        storage.write_json(sweep / "sweep.json", {"format": formats.FORMAT, **best, **settled})


def read(path: Path) -> Ensemble:
    if not (path / "sweep.json").exists():
        run = folder.read(path)
        return Ensemble([run], run.decision, run.verdict)
    sweep = formats.sweep(path)
    if not sweep.get("best"):
        raise UserError(f"The sweep in {path} is unfinished. Run its command again to resume it.")
    with formats.naming_damage(path / "sweep.json"):
        runs = [folder.read(path / "runs" / Path(name).name) for name in sweep["best"]]
        decision = replace(runs[0].decision, threshold=sweep["threshold"])
        return Ensemble(runs, decision, sweep["verdict"], sweep["choices"])
