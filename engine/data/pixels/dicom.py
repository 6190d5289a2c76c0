"""A DICOM file as a viewer shows it. No text from its header leaves here, even in an error."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import pydicom
import xxhash
from pydicom import uid
from pydicom.pixels import apply_color_lut, pixel_array

from engine.data.labels import names
from engine.data.pixels import dicom_codecs
from engine.data.pixels.picture import ANONYMOUS, Picture
from engine.data.pixels.problems import MAX_PIXELS, NO_PICTURE, TOO_LARGE, Unreadable

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_BY_ENCODING = {  # implicit and little-endian
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}

# pydicom's complaints quote the header.
warnings.filterwarnings("ignore", module="pydicom")
pydicom.config.logger.propagate = False


def read(encoded: bytes, window: str) -> Picture:
    """`window` is CENTRE,WIDTH for grey pictures, or "" for the file's own."""
    with _failing_as("its header cannot be read"):
        header = pydicom.dcmread(io.BytesIO(encoded), force=True)
        meta = header.file_meta
        syntax = meta.get("TransferSyntaxUID") or _BY_ENCODING[header.original_encoding]  # type: ignore[index]
        meta.TransferSyntaxUID = syntax
        _require_one_picture(header)
        patient = names.group(str(header.get("PatientID") or "").strip())
        lossy = header.get("LossyImageCompression") == "01" or syntax == uid.JPEGBaseline8Bit
    with _failing_as("its pixels are cut short or cannot be decoded"):
        plugin = dicom_codecs.NAME if syntax in dicom_codecs.SYNTAXES else ""
        if not plugin and syntax not in uid.UncompressedTransferSyntaxes:
            raise Unreadable("its DICOM compression is not JPEG, JPEG-LS, JPEG 2000 or RLE")
        stored = pixel_array(header, index=0, decoding_plugin=plugin)
        stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    with _failing_as("its window or lookup table is not valid"):
        shown = _shown(stored, header, window)
    key = xxhash.xxh3_64_intdigest(patient.encode()) if patient else ANONYMOUS
    return Picture(np.atleast_3d(shown), np.atleast_3d(stored), lossy, key)


@contextlib.contextmanager
def _failing_as(cause: str) -> Iterator[None]:
    try:
        yield
    except (Unreadable, MemoryError, ImportError):
        raise
    except Exception:  # parsers and codecs have no error in common
        raise Unreadable(f"a damaged DICOM file: {cause}") from None


def _require_one_picture(header: Any) -> None:
    if not any(name in header for name in _PIXELS):
        kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
        if not kind or "BitsAllocated" in header or "Image Storage" in uid.UID(kind).name:
            raise Unreadable("a DICOM image without its pixels, perhaps cut short")
        raise Unreadable(f"{NO_PICTURE}: a DICOM file without pixels")
    if (frames := int(header.get("NumberOfFrames") or 1)) > 1:
        raise Unreadable(f"{NO_PICTURE}: a DICOM volume or film of {frames:,} frames")
    if header.Rows * header.Columns > MAX_PIXELS:
        raise Unreadable(TOO_LARGE)


def _shown(stored: np.ndarray, header: Any, window: str) -> np.ndarray:
    """uint8 [H, W] or [H, W, 3]"""
    if header.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored, header)[..., :3]
        return _levels(colours / (65535 if colours.max() > 255 else 255))  # 8 bits may lie in 16
    if header.SamplesPerPixel > 1:
        colours = stored[..., :3]
        return (
            colours if stored.dtype == np.uint8 else _levels(colours / (2**header.BitsStored - 1))
        )
    if stored.itemsize > 2:
        return _grey(stored, header, window)
    # Each value is worked out once, and not for every pixel that has it.
    values = np.arange(int(stored.min()), int(stored.max()) + 1)
    table = np.zeros(256**stored.itemsize, np.uint8)
    table[values] = _grey(values, header, window)
    places = stored.view(f"u{stored.itemsize}")
    return cv2.LUT(places, table) if stored.itemsize == 1 else table.take(places)


def _grey(stored: np.ndarray, header: Any, window: str) -> np.ndarray:
    """The modality's units, then the window, then inversion (PS3.3 C.11)."""
    for group in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for frame in header.get(group) or ():  # where the enhanced formats keep these
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                header.update((frame.get(name) or [{}])[0])
    if header.get("ModalityLUTSequence"):
        values = _looked_up(stored, header.ModalityLUTSequence[0])
    else:
        slope, intercept = _first(header, "RescaleSlope") or 1, _first(header, "RescaleIntercept")
        values = stored.astype(float) * slope + intercept
    centre, width = _first(header, "WindowCenter"), _first(header, "WindowWidth")
    if window:
        centre, width = map(float, window.split(","))
        shares = _windowed(values, centre, width, "LINEAR")
    elif (tables := header.get("VOILUTSequence")) and "LUTData" in tables[0]:
        shares = _looked_up(values, tables[0]) / (2 ** tables[0].LUTDescriptor[2] - 1)
    elif width > 0:
        shares = _windowed(values, centre, width, header.get("VOILUTFunction"))
    elif header.get("BitsStored") == 8 and stored.min() >= 0 and np.array_equal(values, stored):
        shares = values / 255
    else:
        known = values[np.isfinite(values)]
        shares = (values - known.min()) / (np.ptp(known) or 1)
    inverse = header.get("PresentationLUTShape") == "INVERSE"
    levels = _levels(np.nan_to_num(shares))
    return ~levels if inverse or header.PhotometricInterpretation == "MONOCHROME1" else levels


def _first(header: Any, name: str) -> float:
    """A number that may be a list, empty or absent."""
    count = header[name].VM if name in header else 0
    return float(header[name][0] if count > 1 else header[name].value) if count else 0.0


def _looked_up(values: np.ndarray, table: Any) -> np.ndarray:
    """pydicom's own lookup wraps around in an 8-bit table of more than 256 entries."""
    count, first, _ = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):
        size = 1 if len(entries) < 2 * (count or 2**16) else 2
        entries = np.frombuffer(entries, f"{'<' if table.original_encoding[1] else '>'}u{size}")
    return np.take(entries, np.rint(values).astype(int) - first, mode="clip").astype(float)


def _windowed(values: np.ndarray, centre: float, width: float, function: str) -> np.ndarray:
    if function == "SIGMOID":
        return 0.5 + np.tanh(2 * (values - centre) / width) / 2
    if function != "LINEAR_EXACT" and width >= 1:
        centre, width = centre - 0.5, max(width - 1, 1e-9)
    return (values - centre) / width + 0.5


def _levels(shares: np.ndarray) -> np.ndarray:
    return np.rint(255 * shares.clip(0, 1)).astype(np.uint8)
