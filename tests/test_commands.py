import json
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import ROOT, class_folders, finish, start, tiny, tiny_flags

import engine
from engine import recipes
from engine.commands import benchmark, flags, main
from engine.config import SETTINGS


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--config=pcam --data=nowhere", "nowhere does not exist"),
        ("--config=pcma", "Did you mean pcam?"),
        ("--config=pcam:bets", "Did you mean best?"),
        ("--config=pcam --epoch=3", "Did you mean --epochs?"),
        ("--config=pcam --epochs=many", "--epochs=many"),
        ("--config=pcam --learning_rate=nan", "--learning_rate must be"),
        ("--config=pcam --optimizer=adm", "Did you mean adam?"),
        ("--config=images --data=one", "one class, a"),
        ("--config=images --data=two --model=resnet", "Did you mean resnet"),
        ("--config=images --data=two --positive_class=c", "not among the classes"),
        ("--config=images --data=unmatched", "No id in labels.csv matches a file"),
        ("--config=missing.py", "does not exist"),
        ("--data=two", "--config is required"),
        ("evalute", "Did you mean evaluate?"),
        ("evaluate --workdir=two", "not a run folder"),
        ("sweep --config=wdbc --workdir=out", "needs --vary"),
        ("inspect --config=images --data=two --output=two/a/0000.png", ".html file"),
        ("pack --config=images --data=two --output=one", "already exists"),
    ],
)
def test_a_mistake_ends_with_status_2_and_its_cause(tmp_path, monkeypatch, cli, arguments, cause):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "one", {"a": 3})
    class_folders(tmp_path / "two", {"a": 5, "b": 5})
    class_folders(tmp_path / "unmatched", {"images": 2})
    (tmp_path / "unmatched/labels.csv").write_text("id,label\nx,0\ny,1\n")
    assert cause in cli(*arguments.split(), status=2).err.splitlines()[-1]
    assert not (tmp_path / "runs").exists()


def test_help_lists_every_setting_and_imports_nothing_heavy():
    program = (
        "import sys; from engine.commands import main\n"
        "main.run(['--help']), main.run(['--config=pcam', '--epoch=1'])\n"
        "assert not {'jax', 'numpy', 'pandas'} & set(sys.modules)"
    )
    text = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert set(re.findall(r"^  --(\w+)", text, re.M)) == {*SETTINGS, "continue_from"}
    assert all(f"\n  {name} " in text for name in main.COMMANDS)


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "epochs": st.integers(0, 10**6),
            "learning_rate": st.floats(0, 10),
            "augment": st.booleans(),
            "data": st.text(),
        },
    )
)
def test_flags_give_back_what_was_written(settings):
    arguments = [f"--{name}={value}" for name, value in settings.items()]
    assert flags.parse(arguments, [], list(SETTINGS))[1] == settings


def test_variations_take_their_settings_type():
    assert flags.variation("seed=0..2") == ("seed", [0, 1, 2])
    assert flags.variation("augment=true,false") == ("augment", [True, False])


def test_every_recipe_is_valid_and_a_flag_outranks_it():
    for name in recipes.names():
        for recipe in recipes.module(name).RECIPES:
            assert engine.configure(f"{name}:{recipe}", epochs=77).epochs == 77


def test_a_log_is_plain_lines_without_library_noise(images, tmp_path):
    output, log = finish(start(*tiny_flags(images, tmp_path, model="dense1", feed="stream")))
    assert output.startswith("Validation: 20 examples")
    assert not re.search("[\r\x1b]", log)
    starts = [line.split()[0] for line in log.splitlines() if not line.startswith(" ")]
    assert starts == ["Labels", "Groups:", "Training", "epoch", "epoch", "epoch", "Next:"]


def test_the_cache_can_be_seen_and_cleared(images, tmp_path, cli):
    (tmp_path / "mine.txt").touch()
    engine.train(tiny(images, tmp_path / "run", cache_dir=tmp_path))
    assert "pixels" in cli("cache", f"--cache_dir={tmp_path}").out
    cli("cache", f"--cache_dir={tmp_path}", "--clear")
    assert not cli("cache", f"--cache_dir={tmp_path}").out
    assert (tmp_path / "mine.txt").exists()
    assert len(engine.load(tmp_path / "run").predict(images)) == 103


def test_contenders_run_in_their_own_processes_and_a_missing_one_is_shown(tmp_path, monkeypatch):
    from engine.benchmark import bench, processes, runner
    from engine.benchmark.job import Job

    assert tuple(runner.SUITES) == benchmark.SUITES
    monkeypatch.setitem(processes._PROGRAMS, "keras", ("", ("no_such_package",)))
    timer = bench.Bench("test", tmp_path / "out.json", "", 0, 1, tmp_path, lambda _: None)
    job = Job("train", timer.workloads.folder(40).manifest, "dense1", 16)
    timer.row("tiny", "images_per_second", timer.measure(timer.jobs(job, "pytorch", "keras")))
    stored = json.loads((tmp_path / "out.json").read_text())
    assert stored["rows"][0]["values"]["pytorch"] > 0
    assert stored["rows"][0]["values"]["keras"] == "missing"
    assert "jax" in stored["versions"]
