"""A cell's images as content parts. Nothing is fetched, and nothing but an image is sent."""

import io
import re
import stat
import warnings
from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from decision.images import FORMATS
from treeserve.cells import ABSENT
from treeserve_client.values import to_plain
from treewire.contexts import make_image_part
from treewire.errors import InvalidRequestError, quote
from treewire.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)


def list_images(cell: Any) -> list[str | bytes]:
    """Each as its path or its bytes. An empty cell has none."""
    if isinstance(cell, bytes):
        return [cell]
    if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path"}:
        # As Hugging Face's datasets keep one.
        return list_images(cell.get("bytes") or cell.get("path"))
    if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1:
        return [image for item in cell for image in list_images(item)]
    if cell is ABSENT:
        return []
    if getattr(cell, "ndim", 0) or not isinstance(path := to_plain(cell), str | None):
        raise InvalidRequestError("the image is neither a path nor a file's bytes")
    return [path.strip()] if path and path.strip() else []


def load_image(image: str | bytes, folder: Path) -> dict[str, Any]:
    """Raises `InvalidRequestError`."""
    try:
        data = image if isinstance(image, bytes) else _read(image, folder)
        _check(data)
    except (OSError, ValueError) as error:
        name = f" {quote(image)}" if isinstance(image, str) else ""
        cause = error.strerror if isinstance(error, OSError) else error
        raise InvalidRequestError(f"the image{name} cannot be used: {cause}") from None
    return make_image_part(data)


def _read(place: str, folder: Path) -> bytes:
    if place.startswith("data:"):
        return b64decode(place.partition(",")[2])
    if _URL.match(place):
        raise ValueError("a URL is never fetched; download it, and give its path")
    status = (folder / place).stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    _check_size(status.st_size)
    return (folder / place).read_bytes()


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_IMAGE_BYTES:
        raise ValueError(f"it has {num_bytes:,} bytes; the limit is {MAX_IMAGE_BYTES:,}")


def _check(data: bytes) -> None:
    """By its header. The server decodes it."""
    _check_size(len(data))
    too_large = ValueError(f"it has over {MAX_IMAGE_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"):
            width, height = Image.open(io.BytesIO(data), formats=FORMATS).size
    except Image.DecompressionBombError:
        raise too_large from None
    except OSError:
        raise ValueError(f"it is none of {', '.join(FORMATS)}") from None
    if width * height > MAX_IMAGE_PIXELS:
        raise too_large
