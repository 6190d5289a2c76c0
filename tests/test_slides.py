import json

import numpy as np
import pandas as pd
import pytest
import tifffile
from samples import SIDE, class_folders, save, tiny

import engine
from engine import Config, UserError
from engine.benchmark.workloads import Workloads
from engine.data import files
from engine.data.pixels import slides


def core(rng, tumour, tiles=6):
    """Glass with a square of tissue one tile in. Tumour is bluer."""
    image = np.full((tiles * SIDE, tiles * SIDE, 3), 245, np.uint8)
    tissue = image[SIDE:-SIDE, SIDE:-SIDE]
    tissue[:] = rng.normal((120, 70, 190) if tumour else (210, 110, 150), 12, tissue.shape)
    return image


def as_slide(path, image, microns=0.5):
    scale = {"resolution": (1e4 / microns,) * 2, "resolutionunit": "centimeter"} if microns else {}
    tifffile.imwrite(path, image, tile=(32, 32), compression="zlib", **scale)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("cores"), np.random.default_rng(0)
    for number in range(20):
        save(
            root / "data" / ("benign", "cancer")[number % 2] / f"{number}.png",
            core(rng, number % 2),
        )
    scale = {"microns_per_pixel": 1, "image_microns_per_pixel": 1}
    return engine.load(engine.train(tiny(root / "data", root / "run", tiles=True, **scale)).path)


def test_training_on_tiles_gives_one_verdict_per_image(model):
    assert (model.runs[0].metrics["examples"], model.runs[0].metrics["accuracy"]) == (4, 1)


def test_a_slide_is_read_at_the_models_resolution_and_mapped(model, tmp_path, cli):
    rng = np.random.default_rng(1)
    image = core(rng, False)
    image[16:32, 48:64] = core(rng, True)[16:32, 48:64]
    slide = as_slide(tmp_path / "s.tiff", image.repeat(2, 0).repeat(2, 1))
    flags = (f"--workdir={model.runs[0].path}", f"--data={slide}")
    cli("predict", *flags, f"--output={tmp_path}/out.csv", "--verdict=max")
    row = pd.read_csv(tmp_path / "out.csv").iloc[0]
    assert row[["prediction", "positive_share", "largest_region"]].tolist() == ["cancer", 1 / 16, 1]
    assert row["largest_region_mm2"] == pytest.approx(0.016**2)
    tiles = pd.read_csv(tmp_path / "out_tiles/s.tiff.csv")
    assert len(tiles) == 16
    called = tiles.loc[tiles["prediction"] == "cancer", ["x", "y", "width", "height"]]
    assert called.to_numpy().tolist() == [[96, 32, 32, 32]]
    features = json.loads((tmp_path / "out_tiles/s.tiff.geojson").read_text())["features"]
    (found,) = [f for f in features if f["properties"]["classification"]["name"] == "cancer"]
    assert found["geometry"]["coordinates"] == [
        [[96, 32], [128, 32], [128, 64], [96, 64], [96, 32]]
    ]
    cli("explain", *flags, f"--output={tmp_path}/page.html")
    assert "1 of 16 tiles" in (tmp_path / "page.html").read_text()


def test_an_unknown_resolution_is_asked_for_even_if_the_training_images_had_one(model, tmp_path):
    slide = as_slide(tmp_path / "s.tiff", core(np.random.default_rng(0), True), microns=0)
    with pytest.raises(UserError, match="--image_microns_per_pixel"):
        model.predict(slide)
    told = engine.load(model.runs[0].path, image_microns_per_pixel=1)
    assert told.predict(slide)["prediction"].tolist() == ["cancer"]
    assert (
        slides.Slide(
            files.of_file(slide, "s.tiff"), Config(image_size=SIDE).part(slides.Tiling)
        ).tile_side
        == SIDE
    )


def test_one_slide_without_a_resolution_costs_only_its_own_row(model, tmp_path):
    image = core(np.random.default_rng(0), True)
    as_slide(tmp_path / "known.tiff", image, 1), as_slide(tmp_path / "unknown.tiff", image, 0)
    table = model.predict(tmp_path)
    assert table["prediction"].tolist() == ["cancer", ""]
    assert "--image_microns_per_pixel" in table["problem"][1]


def test_validation_slides_choose_the_rule_and_the_threshold(tmp_path):
    """Benign cores have a haze of doubtful tiles, and cancer has one that is sure."""
    rng = np.random.default_rng(0)
    for number in range(40):
        split, ill = ("train", "valid")[number >= 24], number % 2
        image = core(rng, ill and split == "train")
        if split == "valid" and ill:
            image[16:32, 16:32] = core(rng, True)[16:32, 16:32]
        elif split == "valid":
            image = (image * 0.6 + core(rng, True) * 0.4).astype(np.uint8)
        save(tmp_path / "data" / split / ("benign", "cancer")[ill] / f"{number}.png", image)
    run = engine.train(tiny(tmp_path / "data", tmp_path / "run", tiles=True))
    assert (run.metrics["verdict"], run.metrics["accuracy"]) == ("top", 1)
    assert run.metrics["chosen_on_this_split"] == [
        "the rule over tiles",
        "the threshold",
        "the calibration",
    ]
    assert engine.evaluate(run.path, report=False)["accuracy"] == 1
    assert engine.evaluate(run.path, verdict="mean", report=False)["auc"] < 0.5


def test_a_model_of_patches_gives_a_slide_no_class_unless_a_rule_is_named(tmp_path, cli):
    rng = np.random.default_rng(0)
    for number in range(40):
        name = f"{('benign', 'cancer')[number % 2]}/{number}.png"
        save(tmp_path / "data" / name, core(rng, number % 2)[16:32, 16:32])
    fixed = {"resize": "none", "microns_per_pixel": 1, "labelled_centre": 8}
    run = engine.train(tiny(tmp_path / "data", tmp_path / "run", **fixed))
    slide = as_slide(tmp_path / "s.tiff", core(rng, True), 1)
    table = engine.load(run.path).predict(slide)
    assert (table["prediction"][0], table["largest_region"][0]) == ("", pytest.approx(64, abs=16))
    assert engine.load(run.path, verdict="mean").predict(slide)["prediction"][0] == "cancer"
    flags = (f"--workdir={run.path}", f"--data={slide}")
    assert "--verdict" in cli("predict", *flags).err
    cli("explain", *flags, f"--output={tmp_path}/page.html")
    child = engine.train(tiny(tmp_path / "data", tmp_path / "child", pretrained=str(run.path)))
    assert (child.config.microns_per_pixel, child.config.resize) == (1, "none")


def test_slides_of_mixed_magnification_train_at_one(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(12):
        zoom, folder = 1 + (number % 3 == 0), tmp_path / "data" / ("benign", "cancer")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        image = core(rng, number % 2).repeat(zoom, 0).repeat(zoom, 1)
        as_slide(folder / f"{number}.tiff", image, 1 / zoom)
    events = []
    run = engine.train(tiny(tmp_path / "data", tmp_path / "run", tiles=True), events.append)
    assert run.config.microns_per_pixel == 1
    assert {event.total for event in events if "epoch" in getattr(event, "stage", "")} == {10 * 16}


def test_the_highest_tile_needs_a_class_to_be_highest_in(tmp_path):
    data = class_folders(tmp_path / "data", dict.fromkeys("xyz", 5), side=2 * SIDE)
    with pytest.raises(UserError, match="--verdict=max needs --positive_class"):
        engine.train(tiny(data, tmp_path / "run", tiles=True, verdict="max"))


def test_the_benchmarks_jpeg_pyramid_has_tissue_in_its_disc(images, tmp_path):
    path = Workloads(str(images), tmp_path).slide(4096)
    slide = slides.Slide(
        files.of_file(path, path.name), Config(microns_per_pixel=0.972).part(slides.Tiling)
    )
    assert len(slide.cells) / (slide.rows * slide.columns) == pytest.approx(0.28, abs=0.05)
    assert sum(map(len, slide.tiles())) == len(slide.cells)


def test_blank_and_damaged_slides_get_no_verdict(model, tmp_path):
    glass = np.random.default_rng(0).normal(240, 2, (192, 192, 3)).astype(np.uint8)
    as_slide(tmp_path / "blank.tiff", glass)
    whole = as_slide(tmp_path / "cut.tiff", core(np.random.default_rng(0), True)).read_bytes()
    (tmp_path / "cut.tiff").write_bytes(whole[: len(whole) // 2])
    table = model.predict(tmp_path)
    assert table["prediction"].tolist() == ["", ""]
    assert table["problem"][0] == "no tissue"
    assert "damaged" in table["problem"][1]
