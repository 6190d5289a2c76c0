"""The one way from a file to a model's uint8 pixels, for training and prediction alike."""

import contextlib
import errno
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import xxhash

from engine import parallel
from engine.data import files
from engine.data.files import Location
from engine.data.pixels import arrays, copies, formats
from engine.data.pixels.depth import brightest, to_uint8
from engine.data.pixels.picture import Picture
from engine.data.pixels.problems import MAX_PIXELS as MAX_PIXELS
from engine.data.pixels.problems import NO_FILE, NeedsTiles, Unreadable
from engine.errors import PatchjetError, UserError

MAX_FILE_BYTES = 2**30
_MANY_DICOM = 2_000  # below this, threads finish before processes have started
SLIDE_SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".czi")
# These are about the file. Any other error of the system is about the machine or its network.
_LASTING = (
    *(errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR),
    *(errno.ELOOP, errno.EINVAL, errno.ESPIPE, errno.ENXIO, None),
)


@dataclass(frozen=True)
class PixelFormat:
    image_size: int
    channels: int
    resize: str
    bit_depth: int
    window: str = ""  # CENTRE,WIDTH for DICOM
    image_width: int = 0  # if it is not `image_size`

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.image_size, self.image_width or self.image_size, self.channels)

    @property
    def chunk(self) -> int:
        """Images to decode in one piece of work."""
        return max(1, min(256, 2**22 // math.prod(self.shape)))

    def chunk_among(self, files: int) -> int:
        """Smaller for few files, which may be large, so that every core gets some."""
        return min(self.chunk, 1 + files // (2 * parallel.threads()))


class Decoded(NamedTuple):
    pixels: np.ndarray  # uint8 [N, H, W, C], black where there is a problem
    digests: np.ndarray  # uint64 [N], of these pixels
    fingerprints: np.ndarray  # uint64 [N], of the file's pixels, however flipped or turned
    brightest: np.ndarray  # float32 [N], 0 for 8-bit images
    lossy: np.ndarray  # bool [N], whether the file is a JPEG
    sizes: np.ndarray  # int32 [N, 2], height and width in the file
    patients: np.ndarray  # uint64 [N], as in `Picture`
    problems: dict[int, Unreadable]

    @property
    def usable(self) -> np.ndarray:
        return np.delete(self.pixels, list(self.problems), 0) if self.problems else self.pixels


def read_stored(location: Location) -> bytes | np.ndarray:
    """A file's bytes, or an HDF5 row's array."""
    if not location.exists:
        raise Unreadable(NO_FILE)
    if location.size > MAX_FILE_BYTES or location.id.lower().endswith(SLIDE_SUFFIXES):
        raise NeedsTiles("a whole slide, or a file above 1 GB; train on it with --tiles")
    if location.size == 0:
        raise Unreadable("the file is empty")
    try:
        return files.read(location)
    except files.READ_ERRORS as error:
        if getattr(error, "errno", None) in _LASTING:
            raise Unreadable(f"cannot be read: {error}") from None
        raise PatchjetError(
            f"The system failed to read {location.id} ({error}). Run the command again."
        ) from None


def read(location: Location, window: str = "") -> Picture:
    stored = read_stored(location)
    if isinstance(stored, np.ndarray):
        return Picture(stored, stored)
    if formats.is_dicom(stored):
        return _dicom().read(stored, window)
    image = formats.read(stored)
    return Picture(image, image, formats.is_jpeg(stored))


def read_raw(location: Location) -> np.ndarray:
    """[H, W, 1 or 3] at the file's own size and depth. DICOM has the 8 bits of a viewer."""
    return read(location).pixels


def _dicom() -> Any:
    try:
        from engine.data.pixels import dicom
    except ModuleNotFoundError:
        raise UserError("DICOM files need pydicom: pip install pydicom imagecodecs.") from None
    return dicom


def fit(image: np.ndarray, form: PixelFormat) -> np.ndarray:
    """uint8 [H, W, 1 or 3] to the model's size and channels."""
    if image.shape == form.shape:
        return image
    height, width, channels = image.shape
    if channels > form.channels:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    if (height, width) != form.shape[:2]:
        if form.resize == "none":
            problem = NeedsTiles if min(height, width) >= 2 * form.image_size else Unreadable
            raise problem(
                f"is {width}x{height} pixels, but this model works at a fixed scale "
                f"on {form.shape[1]}x{form.shape[0]}"
            )
        image = _resized(image, *form.shape[:2], form.resize)
    if channels < form.channels:
        image = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
    return image.reshape(form.shape)


def _resized(image: np.ndarray, rows: int, columns: int, manner: str) -> np.ndarray:
    """Stretched, or under "pad" in its own proportions, in the middle of black."""
    (height, width), size = image.shape[:2], (columns, rows)
    if manner == "pad":
        scale = min(rows / height, columns / width)
        size = max(1, round(width * scale)), max(1, round(height * scale))
    smooth = cv2.INTER_AREA if width > size[0] or height > size[1] else cv2.INTER_LINEAR
    method = cv2.INTER_NEAREST_EXACT if manner == "nearest" else smooth
    image = cv2.resize(image, size, interpolation=method)
    if size == (columns, rows):
        return image
    across, down = columns - size[0], rows - size[1]
    margins = down // 2, down - down // 2, across // 2, across - across // 2
    return cv2.copyMakeBorder(image, *margins, cv2.BORDER_CONSTANT)


def picture(location: Location, form: PixelFormat, provisional: bool = False) -> np.ndarray:
    return _for_model(read(location, form.window).pixels, form, provisional)


def _for_model(image: np.ndarray, form: PixelFormat, provisional: bool = False) -> np.ndarray:
    return fit(to_uint8(image, form.bit_depth, provisional), form)


def decode(batch: Sequence[Location], form: PixelFormat, provisional: bool = False) -> Decoded:
    """A `provisional` reading is one that a run's depth is yet to be fitted to."""
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # we name each problem
    pixels = np.empty((len(batch), *form.shape), np.uint8)
    fingerprints, levels = np.zeros(len(batch), np.uint64), np.zeros(len(batch), np.float32)
    lossy, sizes = np.zeros(len(batch), bool), np.zeros((len(batch), 2), np.int32)
    patients, problems = np.zeros(len(batch), np.uint64), {}
    unchanged = np.zeros(len(batch), bool)  # these are fingerprinted together, which is quicker
    files.read_ahead(batch)
    for row, location in enumerate(batch):
        try:
            image, stored, lossy[row], patient = read(location, form.window)
            sizes[row] = image.shape[:2]
            pixels[row] = _for_model(image, form, provisional)
            levels[row], patients[row] = brightest(image), patient
            unchanged[row] = stored is image and (image.dtype, image.shape) == ("u1", form.shape)
            if not unchanged[row]:
                [fingerprints[row]] = copies.fingerprints(stored[None])
        except Unreadable as problem:
            pixels[row] = 0
            problems[row] = problem.with_traceback(None)  # which would keep the image alive
    if unchanged.any():
        fingerprints[unchanged] = np.array(copies.fingerprints(pixels), np.uint64)[unchanged]
    digests = digests_of(pixels)
    return Decoded(pixels, digests, fingerprints, levels, lossy, sizes, patients, problems)


def in_parallel(found: Sequence[Location], form: PixelFormat) -> Iterator[Decoded]:
    spread = parallel.in_processes if needs_processes(found) else parallel.in_threads
    chunks = parallel.chunks(found, form.chunk_among(len(found)))
    return spread(functools.partial(decode, form=form), chunks)


def needs_processes(found: Sequence[Location]) -> bool:
    """Whether these are many DICOM files, whose headers are parsed under Python's lock."""
    with contextlib.suppress(Unreadable):
        return len(found) >= _MANY_DICOM and formats.is_dicom(read_stored(found[len(found) // 2]))
    return False


def from_python(images: Any, form: PixelFormat) -> np.ndarray:
    """uint8 [N, H, W, C] for an array, a Pillow image, or a list of them."""
    try:
        given = arrays.split(images)
        if not len(given):
            raise UserError("There is nothing to predict.")
        if isinstance(given, np.ndarray) and (given.dtype, given.shape[1:]) == ("u1", form.shape):
            return given
        return np.stack([_for_model(image, form) for image in given])
    except Unreadable as problem:
        raise UserError(f"An image cannot be used: {problem}.") from None


def digests_of(examples: np.ndarray) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(example) for example in examples], np.uint64)
