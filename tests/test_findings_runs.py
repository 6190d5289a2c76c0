import json
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
from samples import SIDE, save, tiny, tiny_flags
from sklearn.metrics import roc_auc_score

import engine
from engine import assembly, recipes
from engine.config import Config
from engine.data.labels import findings, splits
from engine.data.labels.strata import ByFinding
from engine.errors import UserError

NAMES = ["Pleural Effusion", "Edema", "Mass"]
COLUMNS = {"label_columns": ",".join(NAMES), "blanks": "absent"}


@pytest.fixture(scope="module")
def xrays(tmp_path_factory):
    """Each finding brightens one colour. Cells are 1, 0, blank for 0, and -1 at random."""
    root, rng = tmp_path_factory.mktemp("xrays"), np.random.default_rng(0)
    truth = rng.random((120, 3)) < (0.4, 0.3, 0)
    for number, has in enumerate(truth):
        pixels = rng.integers(40, 150, (SIDE, SIDE, 3)) + 90 * has
        save(root / "images" / f"x{number}.png", pixels.astype(np.uint8))
    cells = np.where(truth, "1.0", rng.choice(["0.0", ""], truth.shape)).astype(object)
    cells[::7, 1] = "-1.0"
    table = pd.DataFrame(cells, columns=NAMES)
    table = table.assign(Path=[f"x{n}.png" for n in table.index], patient=table.index // 2)
    table.to_csv(root / "labels.csv", index=False)
    return root


@pytest.fixture(scope="module")
def trained(xrays, tmp_path_factory):
    return engine.train(tiny(xrays, tmp_path_factory.mktemp("run"), report=True, **COLUMNS))


def found(root, text, files="abcd", **settings):
    for name in files:
        save(root / f"{name}.png", np.zeros((8, 8), np.uint8))
    (root / "labels.csv").write_text(text.replace(" / ", "\n"))
    return recipes.find(Config(data=root, **settings))


CELLS = "file,No Finding,A,B / a,,1,-1 / b,,,1.0 / c,1,0,0 / d,,-1,"


@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        ({"blanks": "absent"}, ["A|?B", "B", "No Finding", "?A"]),
        ({"blanks": "unknown"}, ["A|?B", "?A|B", "No Finding", ""]),
        ({"blanks": "unknown", "uncertain": "positive"}, ["A|B", "?A|B", "No Finding", "A|?B"]),
        ({"blanks": "absent", "uncertain": "negative"}, ["A", "B", "No Finding", "No Finding"]),
        ({"blanks": "absent", "classes": "A=C,b=C"}, ["C", "C", "No Finding", ""]),
        ({"blanks": "absent", "classes": "B="}, ["A", "No Finding", "No Finding", ""]),
    ],
)
def test_cells_mean_what_the_flags_say(tmp_path, settings, labels):
    index = found(tmp_path, CELLS, label_columns="No Finding,A,B", **settings)
    assert index["label"].tolist() == labels
    assert (index["left_out"] != "").tolist() == [not label for label in labels]


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (CELLS, {"label_columns": "A,B"}, "--blanks=absent.*--blanks=unknown"),
        (CELLS, {"label_columns": "A,Z"}, "no column Z"),
        (CELLS, {"label_columns": "A", "label_column": "B"}, "only one of"),
        ("file,A / a,1 / b,2", {"label_columns": "A"}, "line 3, column A: 2 is not"),
        ("file,label / a,A|B / b, / c,B", {}, "--blanks=absent"),
        ("file,label / a,A;B / b,A / c,B", {}, "Join findings by"),
        ("file,label / a,A / b,B", {"classes": "C=A"}, "names C, but the data has A, B"),
        ("file,label / a,A / b,B", {"classes": "A"}, "should read THEIRS=OURS"),
        ("file,label / a,A / b,B", {"classes": "A=B,a=C"}, "two names"),
    ],
)
def test_what_has_two_readings_or_none_is_refused(tmp_path, text, settings, message):
    with pytest.raises(UserError, match=message):
        found(tmp_path, text, **settings)


def test_a_joined_column_is_findings_whatever_its_spelling_and_boxes(tmp_path):
    (tmp_path / "boxes.csv").write_text("file,Finding Label\na,Mass\na,Edema\n")
    text = "file,Finding Labels / a,Mass | Edema / b,No Finding / c,mass|Mass / d, / z,Hernia"
    index = found(tmp_path, text, blanks="absent", skip_missing=True)
    assert index["label"].tolist() == ["Edema|Mass", "No Finding", "Mass", "No Finding", ""]
    assert assembly.targets(index).classes == ("Edema", "Hernia", "Mass")


def test_a_tables_row_with_a_blank_for_no_finding_keeps_its_features(tmp_path):
    (tmp_path / "t.csv").write_text("u,No Finding,label\n1,0,A|B\n2,1,\n")
    index = recipes.find(Config(config="table", data=tmp_path, blanks="absent"))
    assert index.filter(like="feature:").to_numpy().tolist() == [[1], [2]]


def test_classes_are_renamed_merged_and_dropped_at_once(tmp_path):
    index = found(tmp_path, "file,label / a,w / b,x / c,y / d,z", classes="w=x,X=w,y=w,z=")
    assert index["label"].tolist() == ["x", "w", "w", ""] and "--classes" in index["left_out"][3]


def test_many_missing_files_need_a_flag(tmp_path):
    text = "file,label / " + " / ".join(f"{c},{n % 2}" for n, c in enumerate("abcdefghijklmnopq"))
    config = Config(data=tmp_path)
    with pytest.raises(UserError, match="--skip_missing"):
        assembly.load(config, found(tmp_path, text), False, lambda _: None)
    data, _ = assembly.load(config, found(tmp_path, text, skip_missing=True), False, lambda _: None)
    assert len(data.index) == 4 and list(data.left_out.values()) == [13]


@pytest.mark.parametrize("seed", range(3))
def test_folds_keep_patients_whole_and_share_out_rare_findings(seed):
    rng, names = np.random.default_rng(seed), tuple("abcd")
    cells, patients = rng.random((900, 4)) < (0.5, 0.1, 0.03, 0), rng.integers(300, size=900)
    cells[np.unique(patients, return_index=True)[1][:5], 3] = True
    index = pd.DataFrame({"label": findings.texts(cells.astype(np.int8), names), "split": ""})
    index = index.assign(group=patients.astype(str), copy_set=index.index)
    wanted = (Config(folds=5, fold=n, split_seed=seed).part(splits.Splitting) for n in range(5))
    held = np.array([splits.assign(index, w, ByFinding(names))[0] == "valid" for w in wanted])
    assert (held.sum(0) == 1).all() and (
        pd.Series(held.argmax(0)).groupby(patients).std() > 0
    ).sum() == 0
    counts = held.astype(int) @ cells
    assert (counts[:, 3] == 1).all() and (np.ptp(counts, axis=0) <= (10, 5, 2, 0)).all()


def test_the_loss_is_scikit_learns_and_unknown_cells_have_no_gradient():
    import jax
    from sklearn.metrics import log_loss

    from engine.targets import Findings

    logits, labels = np.float32([[2, -1, 0.5]]), np.int32([[1, -1, 0]])
    loss = lambda x: Findings(tuple("abc")).loss(x, labels, 0).sum()  # noqa: E731
    known = log_loss([1, 0], jax.nn.sigmoid(logits[0, ::2]), normalize=False)
    assert loss(logits) == pytest.approx(known / 3, rel=1e-5)
    assert (jax.grad(loss)(logits)[0] == 0).tolist() == [False, True, False]


def test_findings_are_learnt_scored_and_predicted(trained, xrays, cli):
    scores, held = trained.metrics, trained.predictions()
    assert scores["auc"] > 0.9 and scores["undefined"] == ["Mass"]
    assert scores["chosen_on_this_split"] == ["the threshold", "the calibration"]
    assert trained.examples().groupby("group")["split"].nunique().max() == 1
    (raw,) = trained.held_out().values()
    assert trained.history()["valid_loss"].iloc[-1] == pytest.approx(raw.scores()["loss"])
    table = pd.read_csv(xrays / "labels.csv").fillna(0).assign(id=lambda t: "images/" + t["Path"])
    known = held.merge(table, on="id").query("Edema >= 0")
    assert len(known) < len(held)
    assert scores["per_class"]["Edema"]["auc"] == roc_auc_score(known["Edema"], known["p_Edema"])
    again = json.loads(
        cli("evaluate", f"--workdir={trained.path}", f"--compare={trained.path}").out
    )
    assert (
        again["auc"] == pytest.approx(scores["auc"]) and again["threshold"] == scores["threshold"]
    )
    assert again["compared"]["auc"]["difference"] == 0
    predicted = engine.load(trained.path).predict(xrays)
    assert list(predicted) == ["id", "prediction", *(f"p_{name}" for name in NAMES), "unfamiliar"]
    for row in predicted.to_dict("records"):
        over = [name for name in NAMES if row[f"p_{name}"] >= scores["threshold"][name]]
        assert row["prediction"] == ("|".join(over) or "No Finding")


def test_the_pages_show_findings(trained, xrays, cli, tmp_path):
    page = (trained.path / "report.html").read_text()
    assert "Pleural Effusion" in page and "Undefined" in page
    run, image = f"--workdir={trained.path}", xrays / "images" / "x0.png"
    cli("explain", run, f"--data={image}", f"--output={tmp_path}/e.html", "--evidence_for=mass")
    assert "Evidence for Mass" in (tmp_path / "e.html").read_text()
    cli("predict", run, f"--data={xrays}", f"--gallery={tmp_path}/g.html")
    assert "Predicted as Edema" in (tmp_path / "g.html").read_text()
    flags = [f"--{name}={value}" for name, value in COLUMNS.items()]
    cli("inspect", "--config=images", f"--data={xrays}", f"--output={tmp_path}/i.html", *flags)
    assert "cannot be trained" not in (tmp_path / "i.html").read_text()


def test_another_site_has_other_names_and_fewer_findings(trained, xrays, tmp_path):
    site = shutil.copytree(xrays, tmp_path / "site")
    table = pd.read_csv(site / "labels.csv")
    labels = np.where(table[NAMES[0]] == 1, "Effusion|Hernia", "No Finding")
    table[["Path"]].assign(label=labels).to_csv(site / "labels.csv", index=False)
    with pytest.raises(UserError, match=r"Effusion, Hernia.*--classes"):
        engine.evaluate(trained.path, data=site, label_column="label")
    renamed = {"label_column": "label", "classes": "Effusion=Pleural Effusion,Hernia="}
    scores = engine.evaluate(trained.path, data=site, report=False, **renamed)
    assert scores["auc"] > 0.95 and scores["per_class"]["Edema"]["unknown"] == len(table)


def test_a_model_of_classes_is_scored_under_another_sites_names(run, images, tmp_path, cli):
    for theirs, ours in ("ok", "normal"), ("bad", "tumour"), ("blurred", "normal"):
        shutil.copytree(images / ours, tmp_path / theirs)
    command = "evaluate", f"--workdir={run.path}", f"--data={tmp_path}", "--noreport"
    output = cli(*command, "--classes=ok=normal,bad=tumour,blurred=", f"--output={tmp_path}/out")
    assert json.loads(output.out)["examples"] == 103 and "--classes: 61" in output.err
    assert json.loads(output.out)["auc"] > 0.95


def test_shards_keep_the_findings(xrays, cli, tmp_path):
    flags = [f"--{name}={value}" for name, value in COLUMNS.items()]
    cli("pack", "--config=images", f"--data={xrays}", f"--output={tmp_path}/shards", *flags)
    packed, loose = map(
        recipes.find, (Config(data=tmp_path / "shards"), Config(data=xrays, **COLUMNS))
    )
    assert assembly.targets(packed) == assembly.targets(loose)
    assert packed.sort_values("id")["label"].tolist() == loose["label"].tolist()


def test_a_stopped_run_resumes_from_the_stream_to_the_same_predictions(trained, xrays, tmp_path):
    from engine.errors import Interrupted
    from engine.progress import EpochEnded

    def stop(event):
        if isinstance(event, EpochEnded):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted):
        engine.train(tiny(xrays, tmp_path, **COLUMNS), progress=stop)
    assert (
        engine.train(tiny(xrays, tmp_path, feed="stream", **COLUMNS))
        .predictions()
        .equals(trained.predictions())
    )


def test_a_sweep_over_a_table_shares_each_findings_threshold(tmp_path):
    values = np.random.default_rng(0).normal(size=(120, 2))
    table = pd.DataFrame(values, columns=["u", "v"]).assign(A=values[:, 0] > 0, B=values[:, 1] > 1)
    table.to_csv(tmp_path / "t.csv", index=False)
    settings = {"data": tmp_path / "t.csv", "label_columns": "A,B", "folds": 2, "epochs": 30}
    results = engine.sweep("table", workdir=tmp_path / "s", target_recall=0.9, **settings)
    scores = engine.evaluate(tmp_path / "s", report=False)
    assert results["auc"][0] > 0.9 and (tmp_path / "s" / "report.html").exists()
    assert all(own["sensitivity"] >= 0.9 for own in scores["per_class"].values())
    assert engine.load(tmp_path / "s").predict([[3, 3]])["prediction"][0] == "A|B"


@pytest.mark.parametrize(
    "flag", ["--positive_class=Edema", "--balance_classes", "--miss_cost=2", "--tiles", "baseline"]
)
def test_what_is_for_one_class_says_so(xrays, tmp_path, cli, flag):
    flags = tiny_flags(xrays, tmp_path, **COLUMNS)
    flags = [flag, *(flags if flag != "baseline" else flags[:3] + flags[-2:])]
    assert "is for one class per example" in cli(*flags, status=2).err
