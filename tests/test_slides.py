import json

import numpy as np
import pandas as pd
import pytest
import tifffile
from samples import SIDE, save, tiny

import engine
from engine import Config, UserError
from engine.benchmark.material import Material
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
    cli("predict", *flags, f"--output={tmp_path}/out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["prediction"].tolist() == ["cancer"]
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


def test_the_benchmarks_jpeg_pyramid_has_tissue_in_its_disc(images, tmp_path):
    path = Material(str(images), tmp_path).slide(4096)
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
