"""Compressed bodies. TypeSafe's SDK sends zstd wherever it finds the library."""

import zlib

from backports.zstd import ZstdDecompressor, ZstdError

from treeserve_client.wire.errors import InvalidRequestError, quote

COMPRESSIONS = ("gzip", "zstd", "br", "compress", "deflate")
"""HTTP's own, of which the first two are read."""
_GZIP_BITS = 16 + zlib.MAX_WBITS
# Enough for the largest body in blocks of 64 KiB, as parallel compressors write it.
_MAX_FRAMES = 512


def decompress(body: bytes, encoding: str, max_bytes: int) -> bytearray:
    """Stops at `max_bytes`. Raises `InvalidRequestError`."""
    if encoding not in ("gzip", "zstd"):
        raise InvalidRequestError(f"Content-Encoding is {quote(encoding)}; send gzip, zstd or none")
    plain = bytearray()
    for _ in range(_MAX_FRAMES):
        frame = ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(_GZIP_BITS)
        try:
            plain += frame.decompress(body, max_bytes - len(plain))
        except (zlib.error, ZstdError) as error:
            raise InvalidRequestError(f"the body is not valid {encoding}: {error}") from None
        if len(plain) == max_bytes or (frame.eof and not frame.unused_data):
            return plain
        if not frame.eof:
            raise InvalidRequestError(f"the body is not valid {encoding}: it is cut short")
        body = frame.unused_data
    raise InvalidRequestError(f"the body has more than {_MAX_FRAMES} frames of {encoding}")
