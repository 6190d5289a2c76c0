"""A file's bytes as pixels [H, W, 3] of the file's own type, by a library that reads them right."""

import contextlib
import functools
import struct

import cv2
import numpy as np

from engine.data.pixels.problems import TOO_LARGE, NeedsTiles, Unreadable

_FORMATS = "DICOM, TIFF, JPEG, PNG, BMP, GIF and WebP work"
_FILLERS = (128, 64, 65)  # the grey of a JPEG's missing blocks; darker in CMYK
_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC = 256, 257, 258, 259, 262
_STRIP_START, _ORIENTATION, _SAMPLES, _STRIP_BYTES, _PLANES, _TYPE = 273, 274, 277, 279, 284, 339
_ORDINARY = ((1, 1, 8), (1, 1, 16), (2, 3, 8))  # photometric, samples and bits of grey and RGB
_CODECS = (1, 5, 7, 32773)  # none, LZW, JPEG, PackBits; OpenCV would ignore damage to Deflate


def read(encoded: bytes) -> np.ndarray:
    if encoded[:2] in (b"II", b"MM"):
        return _read_tiff(encoded)
    image = _read_with_opencv(encoded)
    if is_jpeg(encoded) and _is_cut_short(encoded, image):
        raise Unreadable("damaged: the JPEG is cut short")
    return image


def is_dicom(stored: object) -> bool:
    """By the mark after its preamble, or in an old file without one, by the first tag's group."""
    starts = (b"\x02\0\0\0", b"\x02\0\x01\0", b"\x08\0", b"\0\x08\0")
    return isinstance(stored, bytes) and (stored[128:132] == b"DICM" or stored.startswith(starts))


def is_jpeg(stored: object) -> bool:
    return isinstance(stored, bytes) and stored[:2] == b"\xff\xd8"


def _read_with_opencv(encoded: bytes) -> np.ndarray:
    try:
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH
        image = cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    except cv2.error as error:
        if "Insufficient memory" in str(error) or "bad_alloc" in str(error):
            raise MemoryError from None
        if "CV_IO_MAX_IMAGE" in str(error):
            raise NeedsTiles(TOO_LARGE) from None
        image = None
    if image is None:
        raise Unreadable(f"damaged, or not a supported format ({_FORMATS})")
    return image


def _is_cut_short(jpeg: bytes, image: np.ndarray) -> bool:
    """OpenCV keeps libjpeg's warnings to itself, so a file that may have one is decoded again.

    Missing data leaves the last block grey, and EXIF may have turned that to any corner.
    In a progressive file it leaves no such sign.
    """
    corners = [(y, x) for y in (0, -1) for x in (0, -1) if image.item(y, x, 1) in _FILLERS]
    if _is_baseline(jpeg) and not any(np.ptp(image[corner]) == 0 for corner in corners):
        return False
    with contextlib.suppress(ModuleNotFoundError):  # JPEGs stay readable with OpenCV alone
        import simplejpeg

        try:
            simplejpeg.decode_jpeg(jpeg, min_height=1, min_width=1, min_factor=8)
        except ValueError as warning:
            return "premature end" in str(warning).lower() or "instead of RST" in str(warning)
    return False


def _is_baseline(jpeg: bytes) -> bool:
    place = 2
    while jpeg[place : place + 2] >= b"\xff\xc4":  # the segments before the frame's
        place += 2 + int.from_bytes(jpeg[place + 2 : place + 4])
    return jpeg[place : place + 2] == b"\xff\xc0"


def _read_tiff(encoded: bytes) -> np.ndarray:
    """tifffile reads every layout, but takes 5 to 10 times as long over a small ordinary one."""
    tags = _ordinary_tags(encoded)
    if not tags:
        from engine.data.pixels import tiffs

        image = tiffs.read(encoded)
        return _read_with_opencv(encoded) if image is None else image
    start, shape = tags.get(_STRIP_START, 0), (tags.get(_HEIGHT, 0), tags.get(_WIDTH, 0), 3)
    size = shape[0] * shape[1] * 3
    bare = tags.get(_COMPRESSION) == 1 and tags.get(_STRIP_BYTES) == size
    if bare and 0 < start < start + size <= len(encoded):  # one strip of RGB, as Kaggle's are
        return np.ndarray(shape, np.uint8, encoded, start)
    return _read_with_opencv(encoded)


def _ordinary_tags(tiff: bytes) -> dict[int, int]:
    """The tags of a TIFF that is one upright page of grey or RGB integers, and none of another."""
    order = "<" if tiff[:2] == b"II" else ">"
    try:
        version, start = struct.unpack_from(order + "HI", tiff, 2)
        end = start + 2 + 12 * struct.unpack_from(order + "H", tiff, start)[0]
        if version != 42 or tiff[end : end + 4] != bytes(4):
            return {}
        tags = _tag_values(order, tiff[start + 2 : end])
        bits = tags.get(_BITS) or struct.unpack_from(order + "H", tiff, tags.get(-_BITS, 0))[0]
    except struct.error:
        return {}
    kind = (tags.get(_PHOTOMETRIC), tags.get(_SAMPLES, 1), bits)
    usual = tags.get(_ORIENTATION, 1) == tags.get(_PLANES, 1) == tags.get(_TYPE, 1) == 1
    return tags if usual and kind in _ORDINARY and tags.get(_COMPRESSION) in _CODECS else {}


@functools.lru_cache(maxsize=16)
def _tag_values(order: str, directory: bytes) -> dict[int, int]:
    """A single value under its tag's code, and the address of several under minus that code."""
    values = {}
    for code, kind, count, field in struct.iter_unpack(order + "HHI4s", directory):
        short = kind == 3 and count == 1
        (value,) = struct.unpack_from(order + ("H" if short else "I"), field)
        values[code if count == 1 else -code] = value
    return values
