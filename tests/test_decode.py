"""Files are written by Pillow and tifffile, and compared with what went into them."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from samples import ROOT

from engine.data import files
from engine.data.pixels import decode, formats

Y, X = np.mgrid[:32, :48]
RGB = np.dstack([5 * X, 7 * Y, 200 - 2 * X - 2 * Y]).astype(np.uint8)


def read(path, bit_depth=0):
    return decode.to_uint8(decode.read_raw(files.of_file(path, path.name)), bit_depth)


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


def test_another_format_is_reported_with_those_that_work(tmp_path):
    (tmp_path / "a.psd").write_bytes(b"8BPS" + bytes(400))
    with pytest.raises(decode.Unreadable, match=r"DICOM, TIFF, JPEG, PNG.* work"):
        read(tmp_path / "a.psd")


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
        "decode.read_raw(files.of_file(sys.argv[1], 'a.png'))"
    )
    command = [sys.executable, "-c", program, tmp_path / "a.png"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert "above the limit of 1,073,741,824 pixels" in ended.stderr


DEEP = RGB * np.uint16(257)
RED, NOISE = RGB[..., [0, 0, 0]], np.random.default_rng(0).integers(0, 256, RGB.shape, np.uint8)
PLANES, GREY = RGB.transpose(2, 0, 1), {"photometric": "minisblack"}
EXTRA = {"photometric": "rgb", "extrasamples": ["unspecified"]}
FOUR = np.dstack([RGB, NOISE[..., 0]])
LAYOUTS = {
    "deep planes": (PLANES * np.uint16(257), {"photometric": "rgb", "planarconfig": 2}, RGB),
    "deep white is zero": (65535 - DEEP[..., 0], {"photometric": "miniswhite"}, RED),
    "deep tiles of grey": (DEEP[..., 0], {"tile": (16, 16), "compression": "lzw"}, RED),
    "strips": (RGB, {"rowsperstrip": 5, "byteorder": ">"}, RGB),
    "two strips": (RGB, {"rowsperstrip": 16}, RGB),
    "Zstandard": (RGB, {"compression": "zstd"}, RGB),
    "infrared": (FOUR, EXTRA, RGB),
    "deep infrared": (FOUR * np.uint16(257), EXTRA, RGB),
    "unassociated alpha": (FOUR, EXTRA | {"extrasamples": ["unassalpha"]}, RGB),
    "three bands": (RGB, GREY | {"planarconfig": 1}, RGB),
    "two bands": (RGB[..., :2], GREY | {"planarconfig": 1}, RGB * [1, 1, 0]),
    "grey floats": (np.float32(RGB[..., 0] / 255), {}, RED),
    "doubles": (RGB / 255, {"photometric": "rgb", "compression": "zstd"}, RGB),
    "ImageJ": (PLANES, {"imagej": True, "metadata": {"axes": "CYX"}}, RGB),
    "OME": (PLANES, GREY | {"ome": True, "metadata": {"axes": "CYX"}}, RGB),
    "OME stack": (
        np.stack([PLANES, 255 - PLANES], axis=1),
        GREY | {"ome": True, "metadata": {"axes": "CZYX"}},
        RGB,
    ),
    "grey pages": (PLANES, GREY, RED),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiffs_give_the_pixels_that_were_saved(tmp_path, layout):
    stored, options, wanted = LAYOUTS[layout]
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    np.testing.assert_array_equal(read(tmp_path / "a.tif"), wanted)


def test_associated_alpha_is_divided_out(tmp_path):
    halved = np.dstack([DEEP // 2, np.full_like(X, 2**15, np.uint16)])
    tifffile.imwrite(tmp_path / "a.tif", halved, photometric="rgb", extrasamples=["assocalpha"])
    np.testing.assert_array_equal(read(tmp_path / "a.tif"), RGB)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_turned_as_pillow_turns_it(tmp_path, orientation):
    tifffile.imwrite(tmp_path / "a.tif", RGB, extratags=[(0x0112, "H", 1, orientation)])
    picture = Image.fromarray(RGB)
    picture.getexif()[0x0112] = orientation
    np.testing.assert_array_equal(read(tmp_path / "a.tif"), ImageOps.exif_transpose(picture))


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ((0, 1, 2), {}),
        ((0, 1, 2), {"planarconfig": "contig"}),
        ((2, 0, 1), {"ome": True, "metadata": {"axes": "CYX"}}),
    ],
)
def test_many_bands_are_refused_by_their_number(tmp_path, axes, options):
    tifffile.imwrite(tmp_path / "a.tif", np.dstack([RGB, NOISE]).transpose(axes), **GREY | options)
    with pytest.raises(decode.Unreadable, match="6 bands"):
        read(tmp_path / "a.tif")


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits"])
@pytest.mark.parametrize("stored", [NOISE, NOISE * np.uint16(257)], ids=["8", "16"])
def test_a_tiff_that_ends_within_its_pixels_is_refused(stored, compression):
    whole = io.BytesIO()
    tifffile.imwrite(whole, stored, compression=compression)
    with pytest.raises(decode.Unreadable, match="damaged"):
        formats.read(whole.getvalue()[:-500])


def test_a_huge_tiff_is_refused_by_its_header(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.float32(RGB), photometric="rgb")
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for side in ("ImageWidth", "ImageLength"):
            tiff.pages.first.tags[side].overwrite(40_000)
    with pytest.raises(decode.NeedsTiles, match="above the limit"):
        read(tmp_path / "a.tif")


def jpeg(pixels, mode="RGB", orientation=1, **options):
    exif, encoded = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(pixels).convert(mode).save(encoded, "JPEG", exif=exif, **options)
    return encoded.getvalue()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "L"},
        {"mode": "CMYK"},
        {"orientation": 6},
        {"progressive": True},
        {"restart_marker_rows": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("kept", [0.4, 0.9])
def test_a_jpeg_that_is_cut_short_but_has_its_end_marker_is_refused(options, kept):
    whole = jpeg(np.tile(NOISE, (4, 3, 1)), **options)
    assert formats.read(whole).size == 12 * NOISE.size
    with pytest.raises(decode.Unreadable, match="cut short"):
        formats.read(whole[: int(kept * len(whole))] + b"\xff\xd9")


@pytest.mark.parametrize("progressive", [False, True])
def test_grey_borders_and_stray_bytes_are_no_damage(progressive):
    padded = np.pad(RGB, ((32, 32), (0, 0), (0, 0)), constant_values=128)
    whole = jpeg(padded, progressive=progressive)
    strayed = whole[:-2] + bytes(40) + whole[-2:]
    np.testing.assert_array_equal(formats.read(strayed), Image.open(io.BytesIO(whole)))


def test_lack_of_memory_is_not_damage(tmp_path):
    Image.new("1", (20_000, 20_000)).save(tmp_path / "a.png")
    program = (
        "import psutil, resource, sys\nfrom engine.data.pixels import formats\n"
        "room = psutil.Process().memory_info().vms + 3 * 10**8\n"
        "resource.setrlimit(resource.RLIMIT_AS, (room, room))\n"
        "formats.read(open(sys.argv[1], 'rb').read())"
    )
    command = [sys.executable, "-c", program, tmp_path / "a.png"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert ended.stderr.splitlines()[-1] == "MemoryError"


def test_zeros_in_place_of_deflated_pixels_are_refused():
    whole = io.BytesIO()
    tifffile.imwrite(whole, NOISE, compression="zlib")
    with pytest.raises(decode.Unreadable, match="damaged"):
        formats.read(whole.getvalue()[:-500] + bytes(500))


def test_strips_that_are_stored_out_of_order_are_read_in_order(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.roll(RGB, 16, axis=0), rowsperstrip=16)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        starts = tiff.pages.first.tags["StripOffsets"]
        starts.overwrite(starts.value[::-1])
    np.testing.assert_array_equal(read(tmp_path / "a.tif"), RGB)
