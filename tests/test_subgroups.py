import json
import re

import numpy as np
import pandas as pd
import pytest
from samples import contents, picture, save, tiny
from sklearn import metrics as reference

import engine
from engine import UserError, storage
from engine.data.labels import attributes


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    """A run, and its two tables as one: that of the images, and that of their patients."""
    root, rng = tmp_path_factory.mktemp("hospital"), np.random.default_rng(0)
    patients = pd.DataFrame(
        {"Patient ID": [f"Zed{n}" for n in range(70)], "label": np.arange(70) % 2}
    )
    patients["Patient Sex"] = np.where(np.arange(70) < 34, "woman", "man")
    patients["PatientAge"] = rng.integers(5, 95, 70)
    patients["Site"] = ["Smallville"] * 4 + [""] * 2 + ["Metropolis"] * 64
    images = patients.loc[patients.index.repeat(2), ["Patient ID", "label"]]
    images["Image Index"] = [f"scan{n}.png" for n in range(140)]
    for name, label in zip(images["Image Index"], images["label"], strict=True):
        save(root / "secret" / name, picture(rng, label ^ (rng.random() < 0.2)))
    images.to_csv(root / "secret/labels.csv", index=False)
    patients.drop(columns="label").to_csv(root / "secret/patients.csv", index=False)
    run = engine.train(tiny(root / "secret", root / "run", shareable=True, report=True))
    return run, images.merge(patients).rename(columns={"Image Index": "id"})


def test_subgroups_and_patients_agree_with_pandas_and_scikit_learn(hospital, tmp_path, cli):
    run, described = hospital
    flags = ("--split=all", "--by=gender,age,site", f"--output={tmp_path}", "--noreport")
    said = cli("evaluate", f"--workdir={run.path}", *flags)
    scores, table = json.loads(said.out), storage.read_csv(tmp_path / "predictions.csv")
    table = table.drop(columns="label").merge(described)
    assert list(scores["by"]["age"])[:2] == ["under 20", "20 to under 40"]
    bands = pd.cut(table["PatientAge"], range(0, 101, 20), False, list(scores["by"]["age"]))
    columns = {"gender": "Patient Sex", "age": bands, "site": table["Site"].replace("", "unknown")}
    for name, column in columns.items():
        assert len(scores["by"][name]) == table.groupby(column).ngroups
        for value, rows in table.groupby(column):
            got = scores["by"][name][value]
            assert (got["examples"], got["groups"]) == (len(rows), len(rows) / 2)
            assert got["auc"] == pytest.approx(reference.roc_auc_score(rows["label"], rows["p_1"]))
            recall = reference.recall_score(rows["label"], rows["prediction"] == "1")
            assert got["sensitivity"] == pytest.approx(recall)
    assert [own["too_small"] for own in scores["by"]["site"].values()] == [False, True, True]
    assert "Smallville *" in said.err
    means, got = table.groupby("Patient ID")[["label", "p_1"]].mean(), scores["patient_level"]
    assert got["auc"] == pytest.approx(reference.roc_auc_score(means["label"], means["p_1"]))
    assert got["accuracy"] == reference.accuracy_score(means["label"], means["p_1"] > 0.5)
    assert f"{got['auc']:.3f} ({got['intervals']['auc'][0]:.3f} to" in said.err


def test_patients_with_two_labels_have_no_score(hospital):
    scored = engine.load(hospital[0].path).held_out()
    assert scored.scores()["patient_level"]["examples"] == len(scored.table) / 2
    scored.table["group"] = np.arange(len(scored.table)) % 3
    assert scored.scores()["patient_level"] is None


def test_no_value_reaches_the_run(hospital):
    assert "Metropolis" in engine.evaluate(hospital[0].path, by=["site"])["by"]["site"]
    assert not [path for path, held in contents(hospital[0].path).items() if b"Metropolis" in held]


def test_shareable_pages_name_nobody_and_figures_hold_their_numbers(hospital, tmp_path, cli):
    run, data = hospital[0], hospital[0].config.data
    given = {"data": data, "split": "all", "by": "sex,patient_id", "compare": run.path}
    secrets = "Zed\\d|scan\\d|secret|image/jpeg|" + re.escape(str(run.path.parent))
    for shareable in (False, True):
        scores = engine.evaluate(run.path, **given, output=tmp_path, shareable=shareable)
        found = set(re.findall(secrets, (tmp_path / "report.html").read_text()))
        assert bool(found) != shareable
    cli(
        "inspect", "--config=images", f"--data={data}", "--shareable", f"--output={tmp_path}/i.html"
    )
    for path in (run.path / "report.html", tmp_path / "i.html", *tmp_path.glob("figures/*")):
        assert not re.search(secrets, path.read_text()), path
    roc = pd.read_csv(tmp_path / "figures/roc.csv", index_col="series")
    for name in ("this model", "the other model"):
        assert reference.auc(*roc.loc[name].to_numpy().T) == pytest.approx(scores["auc"])
    point = [1 - scores["specificity"], scores["sensitivity"]]
    assert roc.loc["this model: operating point"].tolist() == pytest.approx(point)
    by_sex = pd.read_csv(tmp_path / "figures/by_sex.csv", index_col="series")
    assert by_sex["AUC"]["woman"] == pytest.approx(scores["by"]["sex"]["woman"]["auc"])
    assert {p.stem for p in tmp_path.glob("*/*.svg")} == {p.stem for p in tmp_path.glob("*/*.csv")}


def test_a_tables_own_columns_make_subgroups(tmp_path):
    run = engine.train(engine.configure("wdbc", workdir=tmp_path, epochs=1, report=False))
    by_value = engine.evaluate(run.path, by="radius_mean", report=False)["by"]["radius_mean"]
    assert sum(own["examples"] for own in by_value.values()) == run.metrics["examples"]
    assert list(by_value) == ["under 10", "10 to under 15", "15 to under 20", "20 and over"]
    with pytest.raises(UserError, match="could be radius_mean, radius_se, radius_worst"):
        engine.evaluate(run.path, by="radius")
    with pytest.raises(UserError, match="--by=age names no column"):
        engine.evaluate(run.path, by="age")


@pytest.mark.parametrize(
    ("name", "cells", "wanted"),
    [
        (
            "age",
            [f"{n:03d}Y" for n in range(20, 52)] + ["011M"],
            ["under 30", "30 to under 40", "40 and over"],
        ),
        (
            "age",
            [*map(str, range(60, 90)), "90+"],
            ["under 70", "70 to under 80", "80 and over", "90+"],
        ),
        ("site", list(map(str, range(12))), list(map(str, range(12)))),
        ("sex", ["F", "f", "F", "M"], ["F", "M"]),
    ],
)
def test_measures_are_banded_and_codes_are_not(name, cells, wanted):
    values = pd.Series(cells, name=name)
    assert list(attributes.subgroups(values, values.index).categories) == wanted
