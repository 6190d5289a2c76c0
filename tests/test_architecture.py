"""Which module may import which. Imports inside functions count too."""

import ast
import graphlib
import re

from samples import ROOT

LAYERS = [
    "commands __main__",
    "benchmark",
    "workflows",
    "assembly suiting",
    "recipes",
    "inputs",
    "reports classical exporting",
    "training",
    "runs",
    "models",
    "targets",
    "evaluation",
    "data",
]
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "engine").rglob("*.py")
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in PATHS else node.module for name in inner)


IMPORTS = {module: set(imported(path)) & set(PATHS) for module, path in PATHS.items()}


def depth(module):
    package = [*module.split("."), ""][1]
    return next((n for n, names in enumerate(LAYERS) if package in names.split()), len(LAYERS))


def test_imports_point_one_way_and_form_no_cycle():
    assert not [(m, other) for m in IMPORTS for other in IMPORTS[m] if depth(other) < depth(m)]
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(PATHS)


def test_config_stops_at_the_workflows_and_the_hooks():
    takers = {module for module in IMPORTS if "engine.config" in IMPORTS[module]}
    below = {module for module in takers if depth(module) > LAYERS.index("workflows")}
    assert below == {"engine.assembly", "engine.suiting", "engine.recipes", "engine.data.sources"}


def test_the_kind_of_inputs_is_chosen_in_one_place():
    asks = re.compile(
        r"config\.tiles|if (not )?(?!options)\w+\.features\b(?! ==)|isinstance\(.*\b(Rows|Tiles)"
    )
    assert [m for m, path in PATHS.items() if asks.search(path.read_text())] == ["engine.assembly"]
