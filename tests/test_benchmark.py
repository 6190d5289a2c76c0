import json
import sys

import numpy as np
import pandas as pd
import pytest

import engine
from engine.benchmark import processes
from engine.benchmark.bench import Bench
from engine.benchmark.job import TURNS, Job
from engine.benchmark.peers import runtime_peer

TAKES_TURNS = """
import sys
from engine.benchmark.job import work_rate

def work():
    with open(sys.argv[1], "a") as log:
        return log.write(sys.argv[2])

work_rate(work)
"""


def test_contenders_warm_up_once_and_then_alternate(tmp_path):
    def running(name):
        arguments = ["-c", TAKES_TURNS, str(tmp_path / "log"), name]
        return processes._running(arguments, tmp_path, **{TURNS: "3"})

    assert list(processes.in_turns({name: running(name) for name in "ab"})) == ["a", "b"]
    assert (tmp_path / "log").read_text() == "abababab"


@pytest.mark.parametrize(
    ("only", "kept"),
    [("", [0, 1, 2]), ("JET", [0, 1]), ("-step", [1]), ("epoch;vit", [1, 2]), ("step; -vit", [0])],
)
def test_rows_are_chosen_by_their_titles(only, kept, tmp_path):
    bench = Bench("test", tmp_path / "out.json", "", 0, 1, tmp_path, print, only=only)
    titles = ["jet step", "jet second epoch", "vit step"]
    assert [number for number, title in enumerate(titles) if bench.wants(title)] == kept


@pytest.mark.parametrize("suite", ["train", "networks", "predict", "inputs", "scale", "gpu"])
def test_a_filter_that_matches_nothing_measures_nothing(suite, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "no contender may start")
    flags = f"--suite={suite}", "--rows=nothing", f"--output={tmp_path}/out.json"
    assert "--rows" in cli("benchmark", *flags, status=2).err


@pytest.mark.parametrize(("runtime", "streams"), [("onnxruntime", 1), ("openvino", 2)])
def test_the_runtimes_score_files_as_we_do(run, images, tmp_path, runtime, streams):
    engine.export(run.path, tmp_path / "ours.onnx")
    paths = sorted(images.rglob("*.png"))[::10]
    pd.DataFrame({"path": paths}).to_csv(tmp_path / "files.csv")
    (tmp_path / f"{runtime}.json").write_text(json.dumps(["ours.onnx", streams, 4]))
    job = Job("", f"{tmp_path}/files.csv", image_size=16, exports=str(tmp_path), runtime=runtime)
    runtime_peer.predict(job)
    expected = engine.load(run.path).predict(paths)["p_tumour"]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "peer.csv")["label"], expected, atol=1e-5)
