import numpy as np
import pytest
from PIL import Image

from engine.data import files
from engine.data.pixels import decode
from engine.errors import UserError

FORM = decode.PixelFormat(12, 3, "area", 0)
RGB = np.random.default_rng(0).integers(0, 256, (2, 12, 12, 3), np.uint8)
GREY = RGB[..., [0, 0, 0]]


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (RGB, RGB),
        (RGB / 255, RGB),
        (RGB.tolist(), RGB),
        (RGB[0], RGB[:1]),
        (RGB[0].transpose(2, 0, 1), RGB[:1]),
        (RGB.transpose(0, 3, 1, 2), RGB),
        (np.concatenate([RGB, RGB[..., :1]], axis=3), RGB),
        (RGB[0, ..., 0], GREY[:1]),
        (RGB[..., 0], GREY),
        (RGB[:, None, ..., 0], GREY),
        ([RGB[0, ..., 0]] * 3, GREY[[0, 0, 0]]),
        ([Image.fromarray(RGB[0]), RGB[1].repeat(2, 0).repeat(3, 1).transpose(2, 0, 1)], RGB),
    ],
)
def test_every_usual_order_of_axes_gives_the_same_pixels(given, wanted):
    np.testing.assert_array_equal(decode.from_python(given, FORM), wanted)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1", "CMYK", "I;16", "I;16B", "F"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_pillow_image_gives_the_pixels_of_its_file(tmp_path, mode, orientation):
    deep = {"I;16": "<u2", "I;16B": ">u2", "F": "f4"}.get(mode)
    image = Image.fromarray(RGB[0]).convert(mode) if not deep else None
    image = image or Image.fromarray((RGB[0, ..., 0] * 16.0).astype(deep))
    path, exif = tmp_path / ("a.tif" if mode in ("CMYK", "I;16B", "F") else "a.png"), Image.Exif()
    exif[0x0112] = orientation
    image.save(path, exif=exif)
    wanted = decode.to_uint8(decode.read_raw(files.of_file(path, path.name)), 0)
    np.testing.assert_array_equal(decode.from_python(Image.open(path), FORM)[0], wanted)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "nothing to predict"),
        (RGB[:0], "nothing to predict"),
        (np.zeros((4, 12, 12)), "four grey images or one with alpha"),
        (RGB[..., :2], r"\[2, 12, 12, 2\]"),
        (np.zeros(12), r"\[12\]"),
        (None, "arrays of numbers"),
        ([RGB[0], "a.png"], "or of paths alone"),
        (RGB / 127.5 - 1, "negative"),
        (RGB / 50, "white may be 1 or 255"),
    ],
)
def test_what_has_no_one_reading_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        decode.from_python(given, FORM)
