"""What every suite does: run contenders in turn, take medians, and record rows."""

import functools
import json
import statistics
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine import storage
from engine.benchmark import processes
from engine.benchmark.job import Job, Result
from engine.benchmark.material import Folder, Material
from engine.progress import Note, Progress

Contenders = Mapping[str, Callable[[], Result]]


@dataclass
class Bench:
    suite: str
    output: Path
    data: str
    examples: int
    repeats: int
    scratch: Path
    progress: Progress
    rows: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.material, self.cache = Material(self.data, self.scratch), self.fresh()

    def fresh(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def job(self, contender: str, job: Job, cold: bool = False) -> Result:
        return processes.run_job(contender, job, self.fresh() if cold else self.cache)

    def jobs(self, job: Job, *contenders: str) -> dict[str, Callable[[], Result]]:
        return {name: functools.partial(self.job, name, job) for name in contenders}

    def command(self, *arguments: str, cold: bool = False, status: int = 0) -> Result:
        result = processes.run_command(
            list(arguments), self.fresh() if cold else self.cache, status
        )
        return {name: result[name] for name in ("seconds", "peak_gb")}

    def train(
        self, data: Folder | str, *flags: str, cold: bool = False, run: Path | None = None
    ) -> Result:
        """A training command in a new folder, with its last epoch's speed and its scores."""
        run = run or self.fresh()
        path = data if isinstance(data, str) else data.path
        result = self.command(
            f"--data={path}", f"--workdir={run}", "--report=false", *flags, cold=cold
        )
        scores = json.loads((run / "metrics.json").read_text())
        return result | {
            "images_per_second": storage.read_csv(run / "history.csv")["images_per_second"].iloc[
                -1
            ],
            "auc": scores["auc"],
        }

    def measure(self, contenders: Contenders, repeats: int = 0) -> dict[str, Result]:
        """Medians of alternating runs, so that a slow minute of the machine hits all alike."""
        runs: dict[str, list[Result]] = {name: [] for name in contenders}
        for _ in range(repeats or self.repeats):
            for name, run in contenders.items():
                runs[name].append(run())
        return {
            name: results[0]
            if "missing" in results[0]
            else {key: statistics.median(r[key] for r in results) for key in results[0]}
            for name, results in runs.items()
        }

    def row(
        self, title: str, figure: str, results: dict[str, Result], compared: bool = True
    ) -> None:
        """Records `figure` of each contender. The first is ours; the rest are peers or floors."""
        values = {name: result.get(figure, "missing") for name, result in results.items()}
        ours, *others = values.values()
        peers = [value for value in others if value != "missing"]
        row: dict[str, Any] = {"title": title, "figure": figure, "values": values, "runs": results}
        if compared and peers and figure in ("seconds", "images_per_second"):
            row["speedup"] = min(peers) / ours if figure == "seconds" else ours / max(peers)
        self.rows.append(row)
        about = {"suite": self.suite, "data": self.data or "synthetic", "repeats": self.repeats}
        storage.write_json(self.output, about | processes.machine() | {"rows": self.rows})
        self.progress(Note(line(row)))


def line(row: dict[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        if value == "missing":
            return f"{name} missing"
        peak = row["runs"][name].get("peak_gb")
        return f"{name} {value:,.{0 if value >= 1000 else 4}{'f' if value >= 1000 else 'g'}}" + (
            f" ({peak:.1f} GB)" if peak else ""
        )

    figures = ", ".join(shown(name, value) for name, value in row["values"].items())
    speedup = f"; {row['speedup']:.2f}x" if "speedup" in row else ""
    return f"{row['title']}, {row['figure'].replace('_', ' ')}: {figures}{speedup}"
