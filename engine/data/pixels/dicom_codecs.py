"""A decoding plugin for pydicom over imagecodecs, whose codecs all have permissive licences,
and let other threads run. pydicom's usual one for lossless and 12-bit JPEG is under the GPL."""

from typing import Any

import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder

NAME = "patchjet"
_LOSSY_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_JPEG_2000 = (
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
)
SYNTAXES = (
    *(*_LOSSY_JPEG, uid.JPEGLossless, uid.JPEGLosslessSV1),
    *(*uid.JPEGLSTransferSyntaxes, *_JPEG_2000, uid.RLELossless),
)


def is_available(syntax: str) -> bool:
    return True


def decode_frame(frame: bytes, runner: Any) -> bytes | bytearray:
    import imagecodecs

    syntax, colours = runner.transfer_syntax, runner.samples_per_pixel > 1
    if syntax == uid.RLELossless:
        runner.set_option("planar_configuration", 1)
        return imagecodecs.dicomrle_decode(frame, runner.pixel_dtype)
    if syntax in _JPEG_2000:
        image = imagecodecs.jpeg2k_decode(frame)
    elif syntax in uid.JPEGLSTransferSyntaxes:
        image = imagecodecs.jpegls_decode(frame)
    elif not colours:
        image = imagecodecs.jpeg_decode(frame)
    else:  # the stream often leaves its colour space to the DICOM header
        converts = syntax in _LOSSY_JPEG and "YBR" in runner.photometric_interpretation
        space = "YCbCr" if converts else "RGB"
        image = imagecodecs.jpeg_decode(frame, colorspace=space, outcolorspace="RGB")
    if colours:
        runner.set_option("planar_configuration", 0)
        if syntax in _LOSSY_JPEG:
            runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("bits_allocated", 8 * image.itemsize)
    return np.ascontiguousarray(image).tobytes()


for _syntax in SYNTAXES:
    get_decoder(_syntax).add_plugin(NAME, (__name__, "decode_frame"))
