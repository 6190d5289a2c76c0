"""A file's bytes as pixels [H, W, 3] of the file's own type, by a library that reads them right."""

import contextlib
import functools
import itertools
import math
import struct
from typing import Any

import cv2
import numpy as np

from engine.data.pixels.problems import TOO_LARGE, NeedsTiles, Unreadable

_FORMATS = "DICOM, TIFF, JPEG, PNG, BMP, GIF and WebP work"
_FILLERS = (128, 64, 65)  # the grey of a JPEG's missing blocks; darker in CMYK
_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _BIT_ORDER = 256, 257, 258, 259, 262, 266
_STRIP_STARTS, _ORIENTATION, _SAMPLES, _STRIP_BYTES, _PLANES, _TYPE = 273, 274, 277, 279, 284, 339
_INTEGERS = {1: "B", 3: "H", 4: "I"}  # by a tag's type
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
    try:
        page = _Page(encoded)
        ordinary = page.is_ordinary()
        if ordinary and (image := page.uncompressed()) is not None:
            return image
    except struct.error:
        ordinary = False
    if not ordinary:
        from engine.data.pixels import tiffs

        if (image := tiffs.read(encoded)) is not None:
            return image
    return _read_with_opencv(encoded)


class _Page:
    """The first of a TIFF. A tag that lies beyond the file raises struct.error."""

    def __init__(self, tiff: bytes) -> None:
        self._tiff, self._order = tiff, "<" if tiff[:2] == b"II" else ">"
        version, start = struct.unpack_from(self._order + "HI", tiff, 2)
        end = start + 2 + 12 * struct.unpack_from(self._order + "H", tiff, start)[0]
        alone = version == 42 and tiff[end : end + 4] == bytes(4)
        self._held, self._apart = _tags(self._order, tiff[start + 2 : end] if alone else b"")

    def _values(self, tag: int) -> tuple[int, ...]:
        if tag not in self._apart:
            return self._held.get(tag, (1,))
        layout, address = self._apart[tag]
        return struct.unpack_from(layout, self._tiff, address)

    def is_ordinary(self) -> bool:
        """Whether it is the only page, upright, and of grey or RGB integers."""
        photometric, codec = (self._held.get(tag, (0,))[0] for tag in (_PHOTOMETRIC, _COMPRESSION))
        kind = photometric, self._values(_SAMPLES)[0], self._values(_BITS)[0]
        usual = all(self._values(tag)[0] == 1 for tag in (_BIT_ORDER, _ORIENTATION, _PLANES, _TYPE))
        return usual and kind in _ORDINARY and codec in _CODECS

    def uncompressed(self) -> np.ndarray | None:
        """Its RGB pixels where they lie, if its strips are bare and follow one another."""
        starts, sizes = self._values(_STRIP_STARTS), self._values(_STRIP_BYTES)
        shape = self._values(_HEIGHT)[0], self._values(_WIDTH)[0], 3
        *wanted, end = itertools.accumulate(sizes, initial=starts[0])
        bare = self._held[_COMPRESSION] == (1,) and self._values(_SAMPLES) == (3,)
        whole = 0 < starts[0] < starts[0] + math.prod(shape) == end <= len(self._tiff)
        if bare and whole and tuple(wanted) == starts:
            return np.ndarray(shape, np.uint8, self._tiff, starts[0])
        return None


@functools.lru_cache(maxsize=16)
def _tags(order: str, directory: bytes) -> tuple[dict[int, Any], dict[int, tuple[str, int]]]:
    """The integers that a directory holds itself, and the layouts and addresses of longer ones."""
    held, apart = {}, {}
    for tag, kind, count, field in struct.iter_unpack(order + "HHI4s", directory):
        if kind in _INTEGERS and count:
            layout = f"{order}{count}{_INTEGERS[kind]}"
            if struct.calcsize(layout) <= len(field):
                held[tag] = struct.unpack_from(layout, field)
            else:
                apart[tag] = layout, struct.unpack(order + "I", field)[0]
    return held, apart
