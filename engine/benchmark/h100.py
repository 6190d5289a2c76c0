"""Compiles one program for H100s, with no card. It runs as a process of its own."""

import json
import sys
from pathlib import Path
from typing import Any

from jax.experimental import topologies

from engine import recipes
from engine.benchmark.programs import EXAMPLES, Programs
from engine.training import devices


def compiled(kind: str, gpus: int, settings: dict[str, Any], hlo: str) -> dict[str, Any]:
    """Writes the optimised program to the file `hlo`, and says what it is of."""
    card = Path(__file__).with_suffix(".txtpb").read_text()
    node = topologies.get_topology_desc(platform="cuda", target_config=card, topology="1x1x8")
    transformer = settings.pop("transformer", "")
    config = recipes.configure(**settings, precision="bfloat16")
    resident = 20_000 if transformer else EXAMPLES  # larger pictures, so fewer
    programs = Programs(config, devices.split_over(node.devices[:gpus]), resident, transformer)
    program, weights, work = programs.train() if kind == "train" else programs.score()
    executable = program.lower(weights, work).compile()
    Path(hlo).write_text(executable.as_text())
    memory = executable.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "batch_size": programs.config.batch_size if kind == "train" else work.shape[0],
        "width": programs.config.width if config.model == "jet" else None,
        "steps_per_dispatch": programs.steps if kind == "train" else 1,
        "peak_gb": (held + memory.temp_size_in_bytes) / 1e9,
    }


if __name__ == "__main__":
    sys.stdout.write("\n" + json.dumps(compiled(*json.loads(sys.argv[1]))) + "\n")
