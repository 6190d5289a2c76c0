import json

import h5py
import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import engine
from engine import UserError, assembly, recipes
from engine.data import stores
from engine.progress import quiet

WIDTH = 12
QUICK = {"width": 128, "epochs": 12, "learning_rate": 0.003, "report": False}


def bag(rng, ill, size):
    """In an ill one, a few tiles stand out. The mean of any bag says nothing."""
    tiles = rng.normal(size=(size, WIDTH)).astype(np.float32)
    tiles[: ill * (1 + size // 40), :4] += 5
    tiles -= tiles.mean(0)
    return tiles


def write(path, tiles, writer="clam", encoder="uni"):
    path.parent.mkdir(parents=True, exist_ok=True)
    coords = 256 * np.stack(np.divmod(np.arange(len(tiles)), 7), 1)
    with h5py.File(path, "w") as file:
        file["feats" if writer == "stamp" else "features"] = tiles.astype(
            np.float16 if writer == "stamp" else np.float32
        )
        file["coords"] = coords / 2 if writer == "stamp" else coords
        if writer == "stamp":
            file.attrs.update(extractor=encoder, unit="um", tile_size_um=128.0)
        if writer == "trident":
            file["features"].attrs["encoder"] = encoder
            file["coords"].attrs.update(patch_size_level0=256, target_magnification="None")
    return path


def cohort(root, writer="clam", count=100, seed=0):
    rng, rows = np.random.default_rng(seed), []
    for n in range(count):
        name, ill = f"0{n}.1-DX", n // 2 % 2
        write(root / "h5_files" / f"{name}.h5", bag(rng, ill, rng.integers(10, 90)), writer)
        rows.append((f"case{n // 2}", name, ("normal", "tumour")[ill]))
    table = pd.DataFrame(rows, columns=["case_id", "slide_id", "label"])
    if writer == "stamp":
        table = table.set_axis(["PATIENT", "FILENAME", "MSI"], axis=1)
        table.assign(FILENAME=table["FILENAME"] + ".h5").iloc[:, :2].to_csv(
            root / "slide.csv", index=False
        )
        table = table.drop(columns="FILENAME").drop_duplicates()
    table.to_csv(root / "clini.csv", index=False)
    return root


def loaded(data, **settings):
    config = engine.configure("slides", data=data, **settings)
    return assembly.load(config, recipes.find(config), True, quiet)[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("bags")
    settings = QUICK | {"data": cohort(root / "data", "trident"), "workdir": root / "run"}
    return engine.train(engine.configure("slides", **settings | {"report": True}))


@pytest.mark.parametrize("writer", ["clam", "trident", "stamp"])
def test_each_writers_files_and_tables_give_labels_and_patients(tmp_path, writer):
    index = loaded(cohort(tmp_path, writer, 8)).index
    assert index["label"].tolist() == (["normal"] * 2 + ["tumour"] * 2) * 2
    assert index["group"].tolist() == [f"case{n // 2}" for n in range(8)]


def test_attention_finds_the_few_tiles_that_matter(trained, tmp_path, cli):
    assert trained.metrics["auc"] > 0.95
    assert (trained.path / "report.html").exists()
    path = write(tmp_path / "new.h5", bag(np.random.default_rng(5), 1, 200), "trident")
    flags = (f"--workdir={trained.path}", f"--data={path}")
    cli("predict", *flags, f"--output={tmp_path}/p.csv")
    assert pd.read_csv(tmp_path / "p.csv")["prediction"].tolist() == ["tumour"]
    tiles = pd.read_csv(tmp_path / "p_tiles/new.h5.csv")
    assert set(tiles.nlargest(6, "attention")["tile"]) == set(range(6))
    objects = json.loads((tmp_path / "p_tiles/new.h5.geojson").read_text())["features"]
    assert objects[8]["geometry"]["coordinates"][0][:3] == [[256, 256], [512, 256], [512, 512]]
    cli("explain", *flags, f"--output={tmp_path}/e.html")
    assert "Attention, by tile" in (tmp_path / "e.html").read_text()


def test_a_prediction_is_the_published_formula_over_every_tile(trained):
    model, tiles = engine.load(trained.path), bag(np.random.default_rng(1), 0, 20_000)
    weights = jax.tree.map(np.float64, model.scorer.members[0])
    layers, scaling = weights["params"]["network"], weights["fitted"]["scaling"]

    def dense(name, x):
        return x @ layers[name]["kernel"] + layers[name]["bias"]

    hidden = np.maximum(dense("stage0_tiles", (tiles - scaling["mean"]) * scaling["gain"]), 0)
    signal, gate = np.split(dense("stage0_gates", hidden), 2, 1)
    attention = softmax(dense("stage0_attention", np.tanh(signal) / (1 + np.exp(-gate)))[:, 0])
    logits = np.array([[0, dense("output", attention @ hidden).item()]])
    wanted = model.decision.calibration(softmax(logits, 1))[0, 1]
    assert model.predict(tiles)["p_tumour"][0] == pytest.approx(wanted, rel=1e-3)


def test_padding_and_parts_change_no_prediction(tmp_path):
    data = cohort(tmp_path / "data", count=24)
    settings = QUICK | {"data": data, "workdir": tmp_path / "run", "epochs": 2}
    run = engine.train(engine.configure("slides", **settings, tiles_per_image=32))
    during, whole = run.predictions(), engine.load(run.path).predict(data)
    both = during.merge(whole, on="id")
    np.testing.assert_allclose(both["p_tumour_x"], both["p_tumour_y"], atol=1e-5)
    assert engine.evaluate(run.path, report=False)["auc"] == pytest.approx(run.metrics["auc"])


def test_the_parts_of_a_large_bag_hold_each_tile_once(tmp_path):
    cohort(tmp_path, count=8)
    tiles = np.arange(100_000 * WIDTH, dtype=np.float32).reshape(-1, WIDTH)
    write(tmp_path / "h5_files/00.1-DX.h5", tiles)
    data = loaded(tmp_path)
    parts = stores.read(data.store, np.arange(data.index["count"][0]))
    assert parts.shape[1:] == (1024, WIDTH + 1)
    np.testing.assert_array_equal(np.sort(parts[parts[..., -1] == 1][:, 0]), tiles[:, 0])


@pytest.mark.parametrize(
    ("width", "encoder", "message"),
    [(WIDTH, "phikon", r"phikon \(h5_files/03"), (5, "uni", "5 features")],
)
def test_bags_of_another_encoder_are_named(trained, tmp_path, width, encoder, message):
    cohort(tmp_path, "trident", 8)
    write(tmp_path / "h5_files/03.1-DX.h5", np.ones((9, width)), "trident", encoder)
    with pytest.raises(UserError, match=message):
        loaded(tmp_path)
    problems = engine.load(trained.path).predict(tmp_path)["problem"]
    assert (problems != "").tolist() == [n == 3 for n in range(8)]


def test_empty_and_damaged_bags_are_left_out_and_named(tmp_path):
    cohort(tmp_path, count=8)
    write(tmp_path / "h5_files/00.1-DX.h5", np.empty((0, WIDTH)))
    write(tmp_path / "h5_files/01.1-DX.h5", np.full((3, WIDTH), np.nan))
    (tmp_path / "h5_files/02.1-DX.h5").write_text("x")
    problems = " ".join(loaded(tmp_path).skipped["problem"])
    assert problems.startswith("the bag is empty has features that are not finite is not a whole")


def test_folds_train_side_by_side_and_beat_mean_pooling(tmp_path):
    settings = QUICK | {"data": cohort(tmp_path / "data"), "workdir": tmp_path / "sweep"}
    vary = {"model": ["mean_pooling", "attention"]}
    right = engine.sweep("slides", vary, **settings | {"folds": 2}).set_index("model")["accuracy"]
    assert right["attention"] > max(0.9, right["mean_pooling"])
    assert engine.evaluate(tmp_path / "sweep", report=False)["trained_on"] == 0
