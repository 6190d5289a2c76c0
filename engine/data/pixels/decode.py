"""The one way from a file to a model's uint8 pixels, for training and prediction alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import xxhash

from engine.data import files
from engine.data.files import Location
from engine.data.sources import hdf5

MAX_PIXELS = 2**30  # OpenCV's own limit, which it checks before it allocates
MAX_FILE_BYTES = 2**30
SLIDE_SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".czi")
_FORMATS = "8- or 16-bit TIFF, JPEG, PNG, BMP, GIF and WebP work; DICOM, PSD and 4-bit TIFF do not"


class Unreadable(Exception):
    """Why one image cannot be used. The others go on."""


class NeedsTiles(Unreadable):
    """The image is too large to take whole, but may be read in tiles."""


@dataclass(frozen=True)
class PixelFormat:
    image_size: int
    channels: int
    resize: str
    bit_depth: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.image_size, self.image_size, self.channels)

    @property
    def chunk(self) -> int:
        """Images to decode in one piece of work."""
        return max(1, min(256, 2**22 // math.prod(self.shape)))


class Decoded(NamedTuple):
    pixels: np.ndarray  # uint8 [N, H, W, C], black where there is a problem
    digests: np.ndarray  # uint64 [N], of the pixels
    sizes: np.ndarray  # int32 [N, 2], height and width in the file
    problems: dict[int, Unreadable]


def read_image(location: Location, bit_depth: int = 0) -> np.ndarray:
    """uint8 [H, W, 3] at the file's own size."""
    if location.kind == "missing":
        raise Unreadable("no such file")
    if location.size > MAX_FILE_BYTES or location.id.lower().endswith(SLIDE_SUFFIXES):
        raise NeedsTiles("a whole slide, or a file above 1 GB; train on it with --tiles")
    if location.size == 0:
        raise Unreadable("the file is empty")
    try:
        if location.kind == "hdf5":
            return to_uint8(hdf5.read_row(location), bit_depth)
        image = _as_rgb(files.read_bytes(location))
    except files.READ_ERRORS as error:
        raise Unreadable(f"cannot be read: {error}") from None
    except cv2.error as error:
        if "CV_IO_MAX_IMAGE" in str(error):
            raise NeedsTiles(f"above the limit of {MAX_PIXELS:,} pixels for one image") from None
        image = None
    if image is None:
        raise Unreadable(f"damaged, or not a supported format ({_FORMATS})")
    return to_uint8(image, bit_depth)


def _as_rgb(encoded: bytes) -> np.ndarray | None:
    buffer = np.frombuffer(encoded, np.uint8)
    # OpenCV darkens a colour TIFF by its alpha, and only the unchanged form lets us undo that.
    image = cv2.imdecode(buffer, cv2.IMREAD_UNCHANGED) if encoded[:2] in (b"II", b"MM") else None
    if image is None or image.ndim == 2 or image.dtype != np.uint8:
        return cv2.imdecode(buffer, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    if image.shape[2] == 4:
        image = cv2.cvtColor(image, cv2.COLOR_mRGBA2RGBA)
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def to_uint8(image: np.ndarray, bit_depth: int) -> np.ndarray:
    """White is the top of `bit_depth` bits, or of the fewest of 8, 10, 12... that hold it."""
    if image.dtype == np.uint8:
        return image
    darkest, brightest = float(image.min()), float(image.max())
    if not (darkest >= 0 and math.isfinite(brightest)):
        raise Unreadable("has negative or non-finite pixels; scale it to 0..1, or to 8 or 16 bits")
    bits = bit_depth or max(8, 2 * math.ceil(int(brightest).bit_length() / 2))
    white = 1 if image.dtype.kind in "fb" and brightest <= 1 else 2**bits - 1
    return np.rint(np.minimum(image * np.float32(255 / white), 255)).astype(np.uint8)


def fit(image: np.ndarray, form: PixelFormat) -> np.ndarray:
    """uint8 [H, W, 1 or 3] to the model's size and channels."""
    if image.shape == form.shape:
        return image
    height, width, channels = image.shape
    if channels != form.channels:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY if channels == 3 else cv2.COLOR_GRAY2RGB)
    if (height, width) != form.shape[:2]:
        if form.resize == "none":
            problem = NeedsTiles if min(height, width) >= 2 * form.image_size else Unreadable
            raise problem(
                f"is {width}x{height} pixels, but this model works at a fixed scale "
                f"on {form.image_size}x{form.image_size}"
            )
        smooth = cv2.INTER_AREA if max(height, width) > form.image_size else cv2.INTER_LINEAR
        method = cv2.INTER_NEAREST_EXACT if form.resize == "nearest" else smooth
        image = cv2.resize(image, form.shape[:2], interpolation=method)
    return image.reshape(form.shape)


def decode(batch: Sequence[Location], form: PixelFormat) -> Decoded:
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # we name each problem
    pixels = np.empty((len(batch), *form.shape), np.uint8)
    sizes = np.zeros((len(batch), 2), np.int32)
    problems = {}
    files.read_ahead(batch)
    for row, location in enumerate(batch):
        try:
            image = read_image(location, form.bit_depth)
            sizes[row] = image.shape[:2]
            pixels[row] = fit(image, form)
        except Unreadable as problem:
            pixels[row] = 0
            problems[row] = problem.with_traceback(None)  # which would keep the image alive
    return Decoded(pixels, digests_of(pixels), sizes, problems)


def digests_of(examples: np.ndarray) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(example) for example in examples], np.uint64)
