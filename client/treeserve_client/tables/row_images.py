"""A cell's images as content parts. Nothing is fetched, and nothing but an image is sent."""

import os
import re
import stat
from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treeserve_client.tables.cells import ABSENT
from treeserve_client.values import to_plain
from treeserve_client.wire.contexts import ContextError, check_image_size, make_image_part
from treeserve_client.wire.errors import InvalidRequestError, quote

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_IMAGE_START = re.compile(rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)
_ROOT_HINT = "name a folder that holds it with --image-root, or image_root in Python"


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


def load_image(image: str | bytes, folder: Path, root: Path) -> dict[str, Any]:
    """A path starts from `folder`, and must end inside `root`. Raises `InvalidRequestError`."""
    name = f" {quote(image)}" if isinstance(image, str) else ""
    try:
        data = image if isinstance(image, bytes) else _read(image, folder, root)
        check_image_size(len(data))
        if not _IMAGE_START.match(data):
            raise ContextError("has an image that is not PNG, JPEG, WebP or GIF")
    except ContextError as error:
        raise InvalidRequestError(f"the row {error}{name and ':'}{name}") from None
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InvalidRequestError(f"the image{name} cannot be used: {cause}") from None
    return make_image_part(data)


def _read(place: str, folder: Path, root: Path) -> bytes:
    if place.startswith("data:"):
        return b64decode(place.partition(",")[2])
    if _URL.match(place):
        raise ValueError("a URL is never fetched; download it, and give its path")
    # Unlike `Path.resolve`, this leaves a loop of links for `stat` to report.
    path, root = Path(os.path.realpath(folder / place)), root.resolve()
    # Before anything else, so that a table cannot learn which files exist elsewhere.
    if not path.is_relative_to(root):
        raise ValueError(f"it is outside {root}; {_ROOT_HINT}")
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    check_image_size(status.st_size)
    return path.read_bytes()
