import h5py
import numpy as np
import pandas as pd
import pytest
import tifffile
from publishers import by_transformers
from samples import class_folders, picture, save, weights

import engine
from engine.inputs.embedding import Embedder
from engine.training import frozen
from engine.workflows import embed


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    return folder, by_transformers(folder, "Dinov2")


def slide(path, seed=0, channel=0, microns=0.5):
    image = picture(np.random.default_rng(seed), channel, 96)
    path.parent.mkdir(parents=True, exist_ok=True)
    resolution = {"resolution": (1e4 / microns,) * 2, "resolutionunit": "centimeter"}
    tifffile.imwrite(path, image, tile=(32, 32), **resolution)
    return image


def test_pictures_have_their_publishers_features_and_failures_are_listed(network, tmp_path, cli):
    images = np.stack([picture(np.random.default_rng(n), n % 3) for n in range(7)])
    for number, image in enumerate(images):
        save(tmp_path / f"data/{number}.png", image)
    (tmp_path / "data/3b.png").write_text("x")
    flags = (f"--pretrained={network[0]}", f"--data={tmp_path}/data", f"--output={tmp_path}/out")
    cli("embed", *flags)
    with h5py.File(tmp_path / "out/features.h5") as file:
        assert file["ids"].asstr()[:].tolist() == [f"{n}.png" for n in range(7)]
        np.testing.assert_allclose(file["features"], network[1](images)[:, 0], atol=1e-4)
    assert pd.read_csv(tmp_path / "out/skipped.csv")["id"].tolist() == ["3b.png"]
    assert "Use the same settings" in cli("embed", *flags, "--pooling=mean", status=2).err


def test_a_stopped_job_resumes_where_it_was(network, images, tmp_path, monkeypatch):
    def stop(event):
        if getattr(event, "done", 0) > 80:
            raise KeyboardInterrupt

    monkeypatch.setattr(embed, "_AT_ONCE", 40)
    monkeypatch.setattr("engine.data.pixels.decode.PixelFormat.chunk_among", lambda *_: 40)
    config, events = engine.configure("slides", encoder=network[0], data=images), []
    with pytest.raises(KeyboardInterrupt):
        embed.embed(config, tmp_path, stop)
    embed.embed(config, tmp_path, events.append)
    assert [event.done for event in events[1:]] == [103]
    with h5py.File(tmp_path / "features.h5") as file:
        assert len(np.unique(file["features"], axis=0)) == 103


def test_a_slides_tiles_lie_at_their_coords_and_a_finished_one_is_skipped(
    network, tmp_path, cli, monkeypatch
):
    image = slide(tmp_path / "data/a.1.tiff")
    (tmp_path / "data/b.svs").write_text("x")
    flags = (f"--pretrained={network[0]}", f"--data={tmp_path}/data", f"--output={tmp_path}/out")
    assert "b.svs: the slide is damaged" in cli("embed", *flags).err
    with h5py.File(tmp_path / "out/a.1.h5") as file:
        tiles = np.stack([image[y : y + 16, x : x + 16] for x, y in file["coords"][:]])
        assert (len(tiles), file["coords"].attrs["target_magnification"]) == (36, 20)
        np.testing.assert_allclose(file["features"], network[1](tiles)[:, 0], atol=1e-4)
        assert "16 pixels of 0.5 microns" in file["features"].attrs["encoder"]
    (tmp_path / "data/b.svs").unlink()
    monkeypatch.setattr(Embedder, "write_slide", None)
    cli("embed", *flags)


def test_a_run_embeds_what_its_output_layer_takes(run, images, tmp_path, cli):
    cli("embed", f"--workdir={run.path}", f"--data={images}", f"--output={tmp_path}")
    model = engine.load(run.path)
    output = model.scorer.members[0]["params"]["network"]["output"]
    with h5py.File(tmp_path / "features.h5") as file:
        logits = (file["features"][:] @ output["kernel"] + output["bias"])[:, 0]
    assert ((logits > 0) == (model.predict(images)["prediction"] == "tumour")).all()


def test_slides_and_their_feature_files_train_alike(network, tmp_path, cli):
    for number in range(16):
        name = ("normal", "tumour")[number % 2]
        slide(tmp_path / f"data/{name}/{number}.tiff", number, number % 2, 0.5 / (1 + number // 14))
    quick = ("--config=slides", "--width=16", "--epochs=8", "--learning_rate=0.01", "--noreport")
    data, pretrained = f"--data={tmp_path}/data", f"--pretrained={network[0]}"
    assert "--pretrained" in cli(*quick, data, f"--workdir={tmp_path}/run", status=2).err
    cli(*quick, data, pretrained, f"--workdir={tmp_path}/run")
    cli("embed", pretrained, data, f"--output={tmp_path}/features")
    model = engine.load(tmp_path / "run")
    direct, by_files = (
        model.predict(tmp_path / name).assign(id=lambda t: t["id"].str.extract(r"(\d+)")[0])
        for name in ("data", "features")
    )
    assert direct["prediction"].tolist() == ["normal"] * 8 + ["tumour"] * 8
    both = direct.merge(by_files, on="id")
    np.testing.assert_allclose(both["p_tumour_x"], both["p_tumour_y"], atol=1e-5)
    one = f"--data={tmp_path}/data/tumour/1.tiff"
    cli("explain", f"--workdir={tmp_path}/run", one, f"--output={tmp_path}/e.html")
    assert (tmp_path / "e.html").read_text().count("of the attention") == 13


def test_a_frozen_backbone_sees_each_picture_once_and_trains_the_same_head(
    network, tmp_path, monkeypatch
):
    data, events = class_folders(tmp_path / "data", {"normal": 20, "tumour": 20}), []
    settings = {"pretrained": network[0], "freeze": 9, "augment": False, "views": 2, "epochs": 3}
    config = engine.configure("images", data=data, report=False, batch_size=8, **settings)
    quick = engine.train(config.replace(workdir=tmp_path / "quick"), events.append)
    totals = [event.total for event in events if getattr(event, "stage", "") == "embedding"]
    assert totals == [40, 8]
    monkeypatch.setattr(frozen, "on_features", lambda trainee, *_: trainee)
    plain = engine.train(config.replace(workdir=tmp_path / "plain"))
    np.testing.assert_allclose(weights(quick.path), weights(plain.path), atol=1e-5)
    ours, theirs = (run.predictions()["p_tumour"] for run in (quick, plain))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
