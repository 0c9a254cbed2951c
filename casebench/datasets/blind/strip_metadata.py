"""Strip an image's metadata: comments, capture times, serial numbers and embedded previews."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from PIL import ExifTags, Image

from casebench.datasets.images import encode_lossless, read_image_with_alpha

# JPEG markers, by their names in the standard.
SOI = b"\xff\xd8"
EOI = b"\xff\xd9"
SOS = 0xDA
APP0_JFIF = 0xE0
APP1_EXIF = 0xE1
APP14_ADOBE = 0xEE
# The excluded markers occur inside a scan, or have no length field.
_SEGMENT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")


def strip_image_metadata(path: Path, keep_jpeg: bool) -> bytes:
    """Return a file that decodes to the same pixels: the JPEG's own scan data if `keep_jpeg`, else a PNG.

    A PNG keeps the alpha channel, but not the colours of fully transparent pixels.
    """
    # A reduced decode is enough to detect a corrupt JPEG.
    pixels = read_image_with_alpha(path, min_size=(1, 1) if keep_jpeg else None)
    content = path.read_bytes()
    if not (keep_jpeg and content.startswith(SOI)):
        return encode_lossless(pixels)
    with Image.open(io.BytesIO(content)) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    exif_segment = b""
    if orientation in range(2, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        exif_segment = _encode_segment(APP1_EXIF, exif.tobytes())
    return b"".join([SOI, exif_segment, *_extract_required_segments(content), EOI])


def _extract_required_segments(jpeg: bytes) -> Iterator[bytes]:
    """Yield the segments that a decoder needs."""
    match = _SEGMENT_MARKER.search(jpeg)
    while match and match[0] != EOI:
        marker = match[0][1]
        payload_start = match.end() + 2
        payload_end = match.end() + max(int.from_bytes(jpeg[match.end() : payload_start]), 2)
        payload = jpeg[payload_start:payload_end]
        match = _SEGMENT_MARKER.search(jpeg, payload_end)
        # The JFIF and Adobe segments declare the colour space. Only that part of them is kept.
        if marker == APP0_JFIF and payload.startswith(b"JFIF\0"):
            yield _encode_segment(marker, b"JFIF\0\1\1\0\0\1\0\1\0\0")
        elif marker == APP14_ADOBE and payload.startswith(b"Adobe"):
            yield _encode_segment(marker, b"Adobe\0d\0\0\0\0" + payload[11:12])
        elif marker == SOS:
            yield _encode_segment(marker, payload) + jpeg[payload_end : match.start() if match else None]
        elif marker < APP0_JFIF:
            yield _encode_segment(marker, payload)


def _encode_segment(marker: int, payload: bytes) -> bytes:
    return bytes([0xFF, marker]) + (len(payload) + 2).to_bytes(2) + payload
