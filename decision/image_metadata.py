"""Drops an image file's metadata, apart from what turns it upright.

Pillow unpacks all of it on opening a file, which can cost a thousand times the file's size.
"""

import re
from collections.abc import Iterator
from io import BytesIO

from PIL.JpegImagePlugin import APP, COM, MARKER

from tokentree.threads import checkpoint

_PNG_START, _JPEG_START = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_PNG_KEPT = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"eXIf", b"IEND"}
# Besides its data, a chunk has a length, a kind and a checksum.
_PNG_FRAME_BYTES = 12
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xfe]")
_JPEG_SCAN = 0xFFDA
# How each begins. The first two say how the colours are stored.
_JPEG_KEPT = b"JFIF", b"Adobe", b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"


def strip_metadata(file: bytes) -> BytesIO:
    """A damaged file stays damaged. WebP and GIF hold nothing that is unpacked on opening."""
    if file.startswith(_PNG_START):
        return _join(_list_png_chunks(file))
    if file.startswith(_JPEG_START):
        return _join(_list_jpeg_segments(file))
    return BytesIO(file)


def _join(parts: Iterator[bytes]) -> BytesIO:
    """There may be millions, and `bytes.join` would hold 100 bytes for each."""
    joined = BytesIO()
    joined.writelines(parts)
    joined.seek(0)
    return joined


def _list_png_chunks(file: bytes) -> Iterator[bytes]:
    yield _PNG_START
    start = len(_PNG_START)
    while start < len(file):
        checkpoint()
        length, kind = int.from_bytes(file[start : start + 4]), file[start + 4 : start + 8]
        stop = start + _PNG_FRAME_BYTES + length
        if kind in _PNG_KEPT:
            yield file[start:stop]
        start = stop


def _list_jpeg_segments(file: bytes) -> Iterator[bytes]:
    yield _JPEG_START
    stop, wanted = len(_JPEG_START), set(_JPEG_KEPT)
    while marker := _JPEG_MARKER.search(file, stop):
        checkpoint()
        start, stop = marker.span()
        code = int.from_bytes(marker[0])
        if code == _JPEG_SCAN:
            yield file[start:]
            return
        _, _, reader = MARKER[code]
        if reader:
            stop += max(2, int.from_bytes(file[stop : stop + 2]))
        kinds = {kind for kind in wanted if file.startswith(kind, start + 4)}
        wanted -= kinds
        if kinds or reader not in (APP, COM):
            yield file[start:stop]
