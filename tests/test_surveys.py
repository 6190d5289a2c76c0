"""What one pass over the files learns: their scale, their copies and their problems."""

import errno
import itertools

import cv2
import h5py
import numpy as np
import pytest
import tifffile
from samples import class_folders, save

import engine
from engine import assembly, recipes
from engine.data import files, stores
from engine.data.pixels import copies, decode, depth
from engine.data.sources import shards
from engine.errors import PatchjetError, UserError
from engine.progress import quiet
from engine.workflows.pack import pack


def survey(root, keep_pixels=True, **settings):
    config = engine.configure("images", data=root, **{"image_size": 32} | settings)
    found = files.list_files(root).assign(label="a", left_out="")
    return assembly.inputs(config).load(found, keep_pixels, quiet)


def scene(rng, side=64):
    return cv2.resize(rng.integers(30, 220, (9, 9, 3), np.uint8), (side, side))


def turns(image):
    return [np.rot90(side, k) for side in (image, image[::-1]) for k in range(4)]


@pytest.mark.parametrize(
    ("dtype", "levels", "bits", "wanted"),
    [
        ("uint16", [250, 1000, 4000], 12, [16, 62, 249]),
        ("uint16", [10, 20, 40], 8, [10, 20, 40]),
        ("uint8", [10, 20, 40], 0, [10, 20, 40]),
        ("float32", [0.1, 0.4, 1.1], 1, [26, 102, 255]),
        ("float32", [1.2, 2.8, 6.8], 3, [44, 102, 248]),
        ("float32", [3.2, 100, 200], 8, [3, 100, 200]),
    ],
)
def test_one_scale_keeps_brightness_despite_a_hot_pixel(tmp_path, dtype, levels, bits, wanted):
    for number, level in enumerate(levels):
        image = np.full((32, 32), level, dtype)
        image[5, 5] = 255 if dtype == "uint8" else 65535
        tifffile.imwrite(tmp_path / f"{number}.tif", image)
    assert depth.fitted_depth(survey(tmp_path).index["brightest"]) == bits
    pixels = stores.read(survey(tmp_path, bit_depth=bits).store, np.arange(3))
    assert pixels[:, 0, 0, 0].tolist() == wanted
    assert (pixels[:, 5, 5] == 255).all()


def test_tiles_have_the_brightness_and_fingerprint_of_their_slide(tmp_path):
    slide = scene(np.random.default_rng(0), 128) * np.uint16(16)
    for number, turned in enumerate(turns(slide)[:2]):
        tifffile.imwrite(tmp_path / f"{number}.tif", turned, tile=(32, 32))
    index = survey(tmp_path, tiles=True).index
    assert depth.fitted_depth(index["brightest"]) == 12
    assert index["copy_set"].nunique() == 1


def test_a_rare_bright_image_does_not_darken_the_rest():
    assert depth.fitted_depth([0] * 50 + [4000] * 300 + [65535]) == 12


def test_floats_that_would_be_black_are_refused():
    with pytest.raises(UserError, match="all black"):
        depth.fitted_depth([0.001, 0.004])
    with pytest.raises(decode.Unreadable, match="white may be 1 or this run's 4,095"):
        depth.to_uint8(np.full((4, 4, 1), 0.5), 12)


def test_floats_that_overshoot_clip():
    assert depth.to_uint8(np.array([[-0.02, 0.4, 1.03]]), 0).tolist() == [[0, 102, 255]]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_a_fingerprint_is_shared_by_flips_and_turns_alone(dtype):
    image = np.random.default_rng(0).uniform(0, 200, (20, 30, 3)).astype(dtype)
    assert len({copies.fingerprints(turned[None])[0] for turned in turns(image)}) == 1
    changed = image.copy()
    changed[3, 4, 1] += 1
    others = [image, changed, image[..., ::-1], np.roll(image, 1, 0), np.roll(image, 1, 1)]
    assert len(set(copies.fingerprints(np.stack(others)))) == 5


def test_fingerprints_do_not_depend_on_the_model(tmp_path):
    save(tmp_path / "a.png", scene(np.random.default_rng(0)) * np.uint16(16))
    for side in range(28, 36):  # one has the model's own size, and is fingerprinted from its input
        save(tmp_path / f"{side}.png", scene(np.random.default_rng(side), side))
    first, second = survey(tmp_path), survey(tmp_path, image_size=20, channels=1, bit_depth=14)
    assert first.index["fingerprint"].equals(second.index["fingerprint"])


@pytest.mark.parametrize(("suffix", "keep"), [(".png", True), (".jpg", True), (".jpg", False)])
def test_flipped_and_turned_copies_form_sets(tmp_path, suffix, keep, monkeypatch):
    monkeypatch.setattr(decode.PixelFormat, "chunk", 2)  # so that some hold no JPEG
    rng = np.random.default_rng(0)
    for number in range(12):
        image = scene(rng, 70)[:, :61]
        save(tmp_path / f"{number}_original.png", image)
        for turn, turned in enumerate(turns(image)[: number % 9]):
            save(tmp_path / f"{number}_{turn}{suffix}", turned)
    (tmp_path / "0_damaged.png").write_bytes(b"no image")
    index = survey(tmp_path, keep).index
    originals = index["id"].str.partition("_")[0]
    assert index["copy_set"].factorize()[0].tolist() == originals.factorize()[0].tolist()


def test_similar_images_are_not_copies(tmp_path):
    rng = np.random.default_rng(0)
    template = scene(rng)
    for number, (y, x) in enumerate(itertools.product((10, 30, 50), repeat=2)):
        lesion = cv2.circle(template.copy(), (x, y), 3, (255, 255, 255), -1)
        save(tmp_path / f"lesion{number}.jpg", lesion)
        save(tmp_path / f"glass{number}.jpg", rng.integers(235, 245, (64, 64, 3), np.uint8))
    pattern = scene(rng)
    for number in range(60):
        save(tmp_path / f"pattern{number}.jpg", pattern + rng.integers(0, 9, pattern.shape, "u1"))
    assert survey(tmp_path).index["copy_set"].is_unique


def failing(monkeypatch, number):
    whole = files.read_bytes

    def read_bytes(location):
        if location.id.endswith("0000.png"):
            raise OSError(number, "it failed")
        return whole(location)

    monkeypatch.setattr(files, "read_bytes", read_bytes)


def test_the_cache_tries_its_problems_again(tmp_path, monkeypatch):
    class_folders(tmp_path, {"a": 3})
    with monkeypatch.context() as patch:
        failing(patch, errno.EACCES)
        assert [len(survey(tmp_path).skipped) for _ in range(2)] == [1, 1]
    data = survey(tmp_path)
    assert data.skipped.empty
    assert stores.read(data.store, np.arange(3)).min() > 0


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENOMEM])
def test_a_passing_error_is_not_blamed_on_the_file(tmp_path, monkeypatch, number):
    failing(monkeypatch, number)
    with pytest.raises(PatchjetError, match="Run the command again"):
        survey(class_folders(tmp_path, {"a": 3}))


@pytest.mark.parametrize(("dtype", "channels"), [("u2", 3), ("u2", 1), ("f4", 3), ("i4", 1)])
def test_packed_rows_keep_their_bits(tmp_path, dtype, channels):
    rows = np.random.default_rng(0).uniform(0, 4000, (4, 8, 8, channels)).astype(dtype)
    (tmp_path / "data").mkdir()
    for key, values in (("x", rows), ("y", [0, 1, 0, 1])):
        with h5py.File(tmp_path / "data" / f"train_{key}.h5", "w") as stored:
            stored[key] = values
    pack(engine.configure("images", data=tmp_path / "data"), tmp_path / "shards")
    packed = recipes.find(engine.configure("images", data=tmp_path / "shards")).sort_values("id")
    found = [decode.read_raw(location)[..., :channels] for location in files.locations(packed)]
    np.testing.assert_array_equal(found, rows)


def test_a_full_disk_ends_pack_with_the_remedy(tmp_path, monkeypatch):
    writer = shards.tensorflow().io.TFRecordWriter
    monkeypatch.setattr(shards.tensorflow().io, "TFRecordWriter", lambda _: writer("/dev/full"))
    config = engine.configure("images", data=class_folders(tmp_path / "data"))
    with pytest.raises(PatchjetError, match=r"No space left.*another --output"):
        pack(config, tmp_path / "shards")
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
