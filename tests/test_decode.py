"""Files are written by Pillow and tifffile, which share no code with our reader."""

import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image
from samples import ROOT

from engine.data import files
from engine.data.pixels import decode

Y, X = np.mgrid[:32, :48]
RGB = np.dstack([5 * X, 7 * Y, 200 - 2 * X - 2 * Y]).astype(np.uint8)


def read(path, bit_depth=0):
    return decode.read_image(files.of_file(path, path.name), bit_depth)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *[
            (kind, mode)
            for kind in ("TIFF", "PNG")
            for mode in ("RGB", "L", "P", "RGBA", "LA", "1")
        ],
        *[("JPEG", mode) for mode in ("RGB", "L", "CMYK")],
        ("TIFF", "CMYK"),
        ("BMP", "RGB"),
        ("GIF", "P"),
    ],
)
def test_every_kind_decodes_whatever_its_extension(tmp_path, kind, mode):
    path = tmp_path / "picture.JPG"
    Image.fromarray(RGB).convert(mode).save(path, kind)
    np.testing.assert_allclose(read(path), np.asarray(Image.open(path).convert("RGB"), int), atol=2)


@pytest.mark.parametrize("kind", ["TIFF", "PNG"])
def test_alpha_does_not_darken(tmp_path, kind):
    Image.fromarray(np.dstack([RGB, np.full_like(X, 128, np.uint8)])).save(tmp_path / "a", kind)
    np.testing.assert_allclose(read(tmp_path / "a"), RGB.astype(int), atol=2)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RGB).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    tifffile.imwrite(tmp_path / "a.tif", RGB, extratags=[(0x0112, "H", 1, 6)])
    for name in ("a.jpg", "a.tif"):
        np.testing.assert_allclose(read(tmp_path / name), np.rot90(RGB, -1).astype(int), atol=4)


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (RGB, {"tile": (16, 16), "compression": "zlib"}),
        (RGB.transpose(2, 0, 1), {"planarconfig": "separate"}),
        (np.stack([RGB, 255 - RGB]), {}),
        (RGB * np.uint16(257), {"bigtiff": True, "byteorder": ">"}),
    ],
    ids=["tiled", "planar", "pages", "16-bit"],
)
def test_tiff_layouts(tmp_path, stored, options):
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", **options)
    np.testing.assert_array_equal(read(tmp_path / "a.tif"), RGB)


def test_twelve_bits_in_sixteen_are_neither_black_nor_white(tmp_path):
    Image.fromarray(np.uint16([[0, 2048, 4095]])).save(tmp_path / "a.png")
    assert read(tmp_path / "a.png")[0, :, 0].tolist() == [0, 128, 255]
    assert read(tmp_path / "a.png", bit_depth=14)[0, :, 0].tolist() == [0, 32, 64]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_truncated_file_is_refused(tmp_path, kind):
    path = tmp_path / "a"
    Image.fromarray(RGB).save(path, kind)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5])
    with pytest.raises(decode.Unreadable, match="damaged"):
        read(path)


def test_dicom_is_reported_with_the_formats_that_work(tmp_path):
    (tmp_path / "a.dcm").write_bytes(bytes(128) + b"DICM" + bytes(400))
    with pytest.raises(decode.Unreadable, match=r"TIFF, JPEG, PNG.* work; DICOM"):
        read(tmp_path / "a.dcm")


def test_a_fixed_scale_model_never_squashes():
    with pytest.raises(decode.Unreadable, match=r"is 48x32 pixels.*fixed scale"):
        decode.fit(RGB, decode.PixelFormat(32, 3, "none", 0))


def test_nearest_resizing_equals_pillows_which_keras_uses():
    wanted = Image.fromarray(RGB).resize((13, 13), Image.NEAREST)
    np.testing.assert_array_equal(decode.fit(RGB, decode.PixelFormat(13, 3, "nearest", 0)), wanted)


def test_too_many_pixels_are_refused_within_a_memory_cap(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", 40_000, 40_000, 8, 2, 0, 0, 0))
    body = chunk(b"IDAT" + zlib.compress(bytes(1000))) + chunk(b"IEND")
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + body)
    program = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)\n"
        "from engine.data import files\nfrom engine.data.pixels import decode\n"
        "decode.read_image(files.of_file(sys.argv[1], 'a.png'))"
    )
    command = [sys.executable, "-c", program, tmp_path / "a.png"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert "above the limit of 1,073,741,824 pixels" in ended.stderr
