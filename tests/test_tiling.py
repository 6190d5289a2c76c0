import json
import math
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
import xxhash
from samples import save

from engine import Config, UserError
from engine.data import files
from engine.data.pixels import pyramids, slides
from engine.data.pixels.problems import Unreadable
from engine.evaluation.predictions import Decision
from engine.reports import slide_maps

SIZE = 24
DECISION = Decision(("normal", 'a "tumour"'), 'a "tumour"')


def stained(height=200, width=300, seed=0):
    noise = np.random.default_rng(seed).integers(0, 40, (height, width, 3), np.uint8)
    return noise + np.uint8([180, 90, 150])


def tiling(**settings):
    return Config(**{"image_size": SIZE} | settings).part(slides.Tiling)


def opened(path, **settings):
    return slides.Slide(files.of_file(path, path.name), tiling(**settings))


def tiles_of(slide):
    return np.concatenate(list(slide.tiles()))


def tiff(path, image, microns=0.5, **options):
    scale = {"resolution": (1e4 / microns,) * 2, "resolutionunit": "centimeter"} if microns else {}
    tifffile.imwrite(path, image, **{"tile": (64, 64)} | scale | options)
    return path


def cut_by_hand(image, cells, stride):
    padded = np.pad(image, ((99, 99), (99, 99), (0, 0)), "symmetric")
    corners = cells * stride - (SIZE - stride) // 2 + 99
    return np.stack([padded[y : y + SIZE, x : x + SIZE] for y, x in corners])


@pytest.mark.parametrize(
    ("settings", "stride"),
    [
        ({}, SIZE),
        ({"labelled_centre": 8}, 8),
        ({"labelled_centre": 8, "stride": 13}, 13),
        ({"stride": 40}, 40),
    ],
)
def test_cells_cover_all_tissue_and_tiles_are_centred_on_them(tmp_path, settings, stride):
    image = stained(53, 1130)
    slide = opened(tiff(tmp_path / "s.tif", image), **settings)
    grid = np.ndindex(math.ceil(53 / stride), math.ceil(1130 / stride))
    assert sorted(map(tuple, slide.cells)) == list(grid)
    expected = cut_by_hand(image, slide.cells, stride)
    assert (tiles_of(slide) == expected).all()
    assert (slide.read_block(slide.cells[-1:]) == expected[-1]).all()


def test_overlapping_tiles_are_cut_from_one_read_a_few_at_a_time(tmp_path):
    slide, areas = opened(tiff(tmp_path / "s.tif", stained(1100, 1100)), stride=8), []
    assert len(slide.cells) == 138**2
    read = slide._pyramid.read
    slide._pyramid = replace(slide._pyramid, read=lambda *a: areas.append(a[3] * a[4]) or read(*a))
    assert max(map(len, slide.tiles())) <= 256
    assert sum(areas) < 1.1 * 1100**2


def test_skipping_edges_keeps_only_whole_tiles(tmp_path):
    slide = opened(tiff(tmp_path / "s.tif", stained(50, 70)), stride=8, skip_edges=True)
    assert slide.cells.tolist() == [[row, column] for row in range(1, 5) for column in range(1, 7)]


def test_the_rim_of_tissue_is_judged_and_dust_is_not(tmp_path):
    image = np.full((240, 240, 3), 244, np.uint8)
    image[24:48, 24:52] = stained(24, 28)
    image[100:103, 100:103] = (200, 40, 40)
    assert opened(tiff(tmp_path / "s.tif", image)).cells.tolist() == [[1, 1], [1, 2]]


def disc(side):
    y, x = np.ogrid[:side, :side]
    inside = np.hypot(y - side * 0.6, x - side * 0.55) < side * 0.5
    texture = ((y * 7 + x * 13) % 41 + (y * x) % 17)[..., None] + np.array([170, 80, 140])
    return np.where(inside[..., None], texture, 243).astype(np.uint8)


def stored_run_cases(folder):
    image = disc(1301)
    for name, options in ("pyramid.tif", {}), ("pyramid.ome.tif", {"subifds": 1}):
        with tifffile.TiffWriter(folder / name) as writer:
            scale = {"tile": (128, 128), "resolution": (2e4, 2e4), "resolutionunit": "centimeter"}
            writer.write(image, **scale, **options)
            writer.write(image[::2, ::2], subfiletype=1, **scale)
        for microns in 0.51, 0.972:
            yield folder / name, {"microns_per_pixel": microns}
    yield save(folder / "plain.png", image), {"channels": 1}
    yield save(folder / "grey.png", image[..., 1]), {}


RELEASED = ["3b3320f2", "ef3e2ee3", "3b3320f2", "87c09832", "73a3c8ea", "50c5bdf8"]


def test_a_stored_runs_settings_give_the_tiles_that_it_had(tmp_path):
    found = []
    for path, settings in stored_run_cases(tmp_path):
        slide = opened(path, stride=SIZE, skip_edges=True, labelled_centre=8, **settings)
        found.append(xxhash.xxh32_hexdigest(slide.cells.tobytes() + tiles_of(slide).tobytes()))
    assert found == RELEASED  # as version 0.1.0 cuts them


@pytest.mark.parametrize("mark", [1, 4, 50])
@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_coloured_mark_does_not_hide_grey_tissue(tmp_path, mark, suffix):
    image = np.full((240, 240, 3), 244, np.uint8)
    image[48:192, 48:192] = stained(144, 144)[..., 1:2]
    image[96 : 96 + mark, 96 : 96 + mark] = (255, 0, 0)
    assert len(opened(save(tmp_path / f"s{suffix}", image)).cells) == 36


@pytest.mark.parametrize("noise", [0, 2])
def test_dim_glass_is_not_grey_tissue(tmp_path, noise):
    image = np.random.default_rng(0).normal(200, noise, (240, 240, 3)).astype(np.uint8)
    image[48:72, 48:72] = stained(24, 24)
    assert opened(save(tmp_path / "s.png", image)).cells.tolist() == [[2, 2]]


def ome(axes, **more):
    metadata = {"axes": axes, "PhysicalSizeX": 0.5} | more
    return {"microns": 0, "ome": True, "metadata": metadata}


def planes(image):
    return np.moveaxis(image, 2, 0)


def deep(image, bits):
    return np.rint(image * ((2**bits - 1) / 255)).astype(np.uint16)


def focal_planes(image):
    return np.stack([planes(image), 0 * planes(image)], 1)


GREY = {"photometric": "minisblack"}
KINDS = {
    "ome": (np.array, ome("YXS")),
    "ome in nanometres": (np.array, ome("YXS", PhysicalSizeX=500, PhysicalSizeXUnit="nm")),
    "ome in strips": (planes, ome("CYX") | GREY | {"tile": None, "rowsperstrip": 7}),
    "channel planes": (planes, ome("CYX") | GREY | {"compression": "lzw"}),
    "channels of a stack": (focal_planes, ome("CZYX") | GREY),
    "channel planes without ome": (planes, GREY | {"metadata": {"axes": "CYX"}}),
    "strips": (np.array, {"tile": None}),
    "bands": (np.array, GREY | {"planarconfig": "contig"}),
    "a fourth band": (
        lambda i: np.dstack([i, i[..., 0]]),
        {"photometric": "rgb", "extrasamples": [0]},
    ),
    "12 bits": (lambda i: deep(i, 12), {"compression": "zlib", "predictor": True}),
    "16 bits in planes": (lambda i: planes(deep(i, 16)), {"photometric": "rgb", "byteorder": ">"}),
    "14 bits stated": (lambda i: deep(i, 14), ome("YXS", SignificantBits=14)),
    "floats": (lambda i: np.float32(i / 255), {"photometric": "rgb"}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tiff_gives_the_same_tiles(tmp_path, kind):
    image, (stored, options) = stained(), KINDS[kind]
    slide = opened(tiff(tmp_path / "s.tif", stored(image), **options), microns_per_pixel=0.5)
    assert (slide.microns_per_pixel, len(slide.cells)) == (0.5, 9 * 13)
    assert (tiles_of(slide) == cut_by_hand(image, slide.cells, SIZE)).all()


def test_an_ome_pyramid_is_read_from_its_smaller_level(tmp_path):
    image, half = stained(192, 288), stained(96, 144, seed=1)
    with tifffile.TiffWriter(tmp_path / "s.ome.tif") as writer:
        writer.write(
            planes(image), tile=(64, 64), subifds=1, metadata=ome("CYX")["metadata"], **GREY
        )
        writer.write(planes(half), tile=(64, 64), subfiletype=1, **GREY)
    slide = opened(tmp_path / "s.ome.tif", microns_per_pixel=1)
    assert (tiles_of(slide) == cut_by_hand(half, slide.cells, SIZE)).all()


def test_jpeg_tiles_are_decoded_as_by_tifffile_itself(tmp_path):
    path = tiff(tmp_path / "s.tif", stained(), compression="jpeg", **ome("YXS"))
    assert (opened(path).thumbnail == tifffile.imread(path)).all()


def test_a_deep_slide_has_one_scale_that_a_hot_pixel_does_not_move(tmp_path):
    raw = np.full((64, 2048), 3000, np.uint16)
    raw[:, 1024:], raw[5, 5] = 600, 65535
    path = tiff(tmp_path / "s.tif", raw)
    assert opened(path).brightest == 3000
    assert opened(path).thumbnail[0, [0, -1], 0].tolist() == [187, 37]
    assert opened(path, bit_depth=14).thumbnail[0, [0, -1], 0].tolist() == [47, 9]
    stated = tiff(tmp_path / "stated.tif", raw, **ome("YX", SignificantBits=14))
    assert opened(stated).thumbnail[0, [0, -1], 0].tolist() == [47, 9]
    assert opened(tiff(tmp_path / "8.tif", stained())).brightest == 0


def test_a_cut_ome_file_is_damaged(tmp_path):
    path = tiff(tmp_path / "s.tif", stained(), **ome("YXS"))
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(Unreadable, match="damaged"):
        tiles_of(opened(path))


def test_copies_share_a_fingerprint_however_they_are_turned_stored_or_tiled(tmp_path):
    image = stained(60, 1100)
    copies = [
        opened(tiff(tmp_path / "a.tif", image), stride=8, microns_per_pixel=1),
        opened(save(tmp_path / "b.png", image[::-1])),
        opened(tiff(tmp_path / "c.tif", np.rot90(image), **ome("YXS"))),
    ]
    assert len({copy.fingerprint for copy in copies}) == 1
    assert (
        opened(save(tmp_path / "d.png", np.roll(image, 9, 1))).fingerprint != copies[0].fingerprint
    )


def test_a_missing_resolution_is_that_slides_problem(tmp_path):
    path = tiff(tmp_path / "s.tif", stained(), microns=25_400 / 300)
    with pytest.raises(Unreadable, match="--image_microns_per_pixel"):
        opened(path, microns_per_pixel=1)
    assert opened(path, microns_per_pixel=1, image_microns_per_pixel=0.5).tile_side == 2 * SIZE


def test_slides_of_mixed_magnification_get_one_resolution(tmp_path):
    scales = {"a": 0.25, "b": 0.252, "c": 0.495, "d": 0.5, "none": 0}
    paths = {name: tiff(tmp_path / f"{name}.tif", stained(), scales[name]) for name in scales}
    paths["cut"] = tmp_path / "cut.tif"
    paths["cut"].write_bytes(b"II*\0")

    def common(names, **settings):
        found = [files.of_file(paths[name], paths[name].name) for name in names.split()]
        return slides.common_resolution(found, tiling(**settings))

    assert (common("a b c d cut"), common("none cut")) == (pytest.approx(0.495), 0)
    assert common("a none", image_microns_per_pixel=1) == 1
    with pytest.raises(UserError, match=r"none\.tif.*--image_microns_per_pixel"):
        common("a none")
    sides = [opened(paths[name], microns_per_pixel=0.495).tile_side for name in "ad"]
    assert sides == [pytest.approx(SIZE * 0.495 / 0.25), SIZE]


def scored(slide, positive, decision=DECISION):
    hot = np.array([tuple(cell) in positive for cell in slide.cells.tolist()]) * 0.8 + 0.1
    return slide_maps.ScoredSlide("s", slide, decision, np.stack([1 - hot, hot], 1), 1)


def objects(folder):
    features = json.loads((folder / "s.geojson").read_text())["features"]
    return [
        (f["properties"]["classification"]["name"], f["geometry"]["coordinates"][0])
        for f in features
    ]


def test_the_extent_counts_cells_that_touch_at_a_corner(tmp_path):
    slide = opened(
        tiff(tmp_path / "s.tif", stained(80, 160)), labelled_centre=8, microns_per_pixel=1
    )
    positive = {(0, 0), (1, 1), (2, 2), (4, 6), (4, 7)}
    assert scored(slide, positive).extent() == pytest.approx(
        {"positive_share": 0.1, "largest_region": 3, "largest_region_mm2": 3 * 0.008**2}
    )
    assert list(scored(slide, set()).extent().values()) == [0, 0, 0]
    assert np.isnan(list(scored(slide, positive, Decision(("a", "b"))).extent().values())).all()
    unscaled = opened(save(tmp_path / "s.png", stained()))
    assert math.isnan(scored(unscaled, positive).extent()["largest_region_mm2"])


def test_boxes_tile_the_image_and_qupaths_start_at_the_scanned_area(tmp_path, monkeypatch):
    import openslide

    bounds = {"openslide.bounds-x": "10", "openslide.bounds-y": "3"}
    monkeypatch.setattr(openslide.OpenSlide, "properties", bounds)
    scored(opened(tiff(tmp_path / "s.tif", stained(50, 70)), stride=8), {(2, 3)}).write(tmp_path)
    table = pd.read_csv(tmp_path / "s.csv")
    assert (table["width"] * table["height"]).sum() == 50 * 70
    assert table.loc[table["prediction"] != "normal", ["x", "y"]].to_numpy().tolist() == [[24, 16]]
    ring = [[14, 13], [22, 13], [22, 21], [14, 21], [14, 13]]
    assert [found for found in objects(tmp_path) if found[0] != "normal"] == [('a "tumour"', ring)]


def test_a_crowded_map_joins_like_cells_and_loses_no_hot_one(tmp_path, monkeypatch):
    monkeypatch.setattr(slide_maps, "_MOST_OBJECTS", 100)
    monkeypatch.setattr(pyramids, "THUMBNAIL_SIDE", 10)
    scored(opened(tiff(tmp_path / "s.tif", stained(64, 320)), stride=8), {(1, 1)}).write(tmp_path)
    found = objects(tmp_path)
    assert len(found) == 8 + 2
    assert sum(cv2.contourArea(np.array(ring, np.int32)) for _, ring in found) == 64 * 320
    assert found[2] == ('a "tumour"', [[8, 8], [16, 8], [16, 16], [8, 16], [8, 8]])
    blue, _, red = cv2.split(cv2.imread(str(tmp_path / "s.png")))
    assert np.argwhere(red > blue).tolist() == [[0, 0]]
