"""What every suite does: run contenders in turn, take medians, and record rows."""

import functools
import json
import statistics
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine import storage
from engine.benchmark import processes
from engine.benchmark.job import RATE, Job, Result
from engine.benchmark.workloads import Workloads
from engine.progress import Note, Progress

Contenders = dict[str, Any]  # by name, a function that runs it once and gives its Result
Jobs = dict[str, tuple[str, Job]]  # by name, a program and what it is to do
Results = dict[str, Result]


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
    lines: list[str] = field(default_factory=list)
    tuning: dict[str, Any] = field(default_factory=dict)  # the settings that peers tried
    caveat: str = ""  # begins every title
    only: str = ""  # words of the rows to measure, and with a minus of those to leave out

    def __post_init__(self) -> None:
        self.workloads, self.cache = Workloads(self.data, self.scratch), self.fresh()

    def wants(self, *titles: str) -> bool:
        """Whether any of these rows is to be measured."""
        words = [word.strip().lower() for word in self.only.split(";") if word.strip()]
        unwanted = [word[1:] for word in words if word.startswith("-")]
        wanted = [word for word in words if not word.startswith("-")] or [""]
        return any(
            any(word in title for word in wanted) and not any(word in title for word in unwanted)
            for title in map(str.lower, titles)
        )

    def fresh(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def job(self, job: Job, contender: str = "patchjet", cold: bool = False) -> Result:
        return processes.run_job(contender, job, self.fresh() if cold else self.cache)

    def jobs(self, job: Job, *contenders: str, cold: bool = False) -> Contenders:
        return {name: functools.partial(self.job, job, name, cold) for name in contenders}

    def once(self, job: Job, contender: str) -> Contenders:
        """For a peer that is too slow to repeat, and too far behind for that to matter."""
        return {contender: functools.cache(functools.partial(self.job, job, contender))}

    def rates(self, title: str, jobs: Jobs) -> Results:
        """A row of warm speeds. Each process starts once, and they take turns at timed bursts."""
        running = {n: processes.started(*own, self.cache, self.repeats) for n, own in jobs.items()}
        self.row(title, RATE, results := processes.in_turns(running))
        return results

    def command(self, *arguments: str, cold: bool = False, status: int = 0) -> Result:
        """patchjet's command line, as a user calls it."""
        cache = self.fresh() if cold else self.cache
        result = processes.run_python(["-m", "engine", *arguments], cache, status)
        return {name: result[name] for name in ("seconds", "peak_gb")}

    def train(self, data: str, *flags: str, cold: bool = False, run: Path | None = None) -> Result:
        """A training command in a new folder, with its last epoch's speed and its scores."""
        run = run or self.fresh()
        flags = f"--data={data}", f"--workdir={run}", "--report=false", *flags
        result, history = self.command(*flags, cold=cold), storage.read_csv(run / "history.csv")
        auc = json.loads((run / "metrics.json").read_text())["auc"]
        return result | {RATE: history[RATE].iloc[-1], "auc": auc}

    def measure(self, contenders: Contenders, repeats: int = 0) -> Results:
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

    def row(self, title: str, figure: str, results: Results, compared: bool = True) -> None:
        """Records `figure` of each contender. The first is ours; the rest are peers or floors."""
        values = {name: result.get(figure, "missing") for name, result in results.items()}
        ours, *others = values.values()
        peers = [value for value in others if value != "missing"]
        row: dict[str, Any] = {
            "title": self.caveat + title,
            "figure": figure,
            "values": values,
            "runs": results,
        }
        if compared and peers and figure in ("seconds", RATE):
            row["speedup"] = min(peers) / ours if figure == "seconds" else ours / max(peers)
        self.rows.append(row)
        about = {"suite": self.suite, "data": self.data or "synthetic", "repeats": self.repeats}
        measured = {"rows": self.rows, "tuning": self.tuning}
        storage.write_json(self.output, about | processes.machine() | measured)
        self.say(line(row))

    def say(self, text: str) -> None:
        self.lines.append(text)
        self.progress(Note(text))


def alike(job: Job, *contenders: str) -> Jobs:
    return {name: (name, job) for name in contenders}


def line(row: dict[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        if value == "missing":
            return f"{name} missing"
        peak = row["runs"][name].get("peak_gb")
        number = f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
        return f"{name} {number} ({peak:.1f} GB)" if peak else f"{name} {number}"

    figures = ", ".join(shown(name, value) for name, value in row["values"].items())
    speedup = f"; {row['speedup']:.2f}x" if "speedup" in row else ""
    return f"{row['title']}, {row['figure'].replace('_', ' ')}: {figures}{speedup}"
