"""A context's images. A router checks their headers alone, and only an engine decodes them."""

import warnings
from base64 import b64decode
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image, ImageOps, UnidentifiedImageError

from decision.image_metadata import strip_metadata
from tokentree.scorer import Images
from treeserve_client.wire.contexts import ContextError, ImageUrl, check_image_size
from treeserve_client.wire.errors import InvalidRequestError
from treeserve_client.wire.limits import MAX_IMAGE_PIXELS

# Pillow knows dozens more, and runs Ghostscript for some.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# As in a JPEG. Tags can point to the same bytes, so reading them takes the square of this.
_MAX_EXIF_BYTES = 2**16

# Our own limit is lower, and gives an error.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class ImageError(InvalidRequestError):
    """From an engine, which does not know a context's name. Its message reads on from that."""


@dataclass(frozen=True)
class ImageSpec:
    """How a vision model takes images."""

    placeholders: tuple[str, ...]
    """What stands in a prompt for the first image, for the second, and so on to the last."""
    num_tokens: int
    """An estimate for one image. Only the engine knows how many it becomes."""
    max_pixels: int | None = None
    """A larger image is shrunk to this."""

    def attach(self, files: tuple[bytes, ...]) -> Images:
        return Images(files, len(files) * self.num_tokens, self.max_pixels)


def read_images(urls: Sequence[ImageUrl], spec: ImageSpec | None) -> tuple[bytes, ...]:
    """Each one's file. Raises `ContextError`."""
    if urls and spec is None:
        raise ContextError("has an image, but this model reads only text")
    if spec and len(urls) > (limit := len(spec.placeholders)):
        raise ContextError(f"has {len(urls):,} images; the limit is {limit}")
    files = tuple(_read_data_url(url) for (url,) in urls)
    for file in files:
        check_header(file)
    return files


def check_header(file: bytes) -> None:
    """Raises `ContextError`."""
    too_large = f"pixels; the limit is {MAX_IMAGE_PIXELS:,}"
    try:
        width, height = _open(file).size
    except UnidentifiedImageError:
        raise ContextError("has an image that is not PNG, JPEG, WebP or GIF") from None
    except Image.DecompressionBombError:
        raise ContextError(f"has an image of too many {too_large}") from None
    except (OSError, ValueError) as error:
        raise ContextError(f"has an image that cannot be read: {error}") from None
    if width * height > MAX_IMAGE_PIXELS:
        raise ContextError(f"has an image of {width:,} by {height:,} {too_large}")


def decode_upright(file: bytes) -> Image.Image:
    """Raises whatever Pillow does."""
    image = _open(file)
    image.load()  # a PNG's EXIF data may follow its pixels
    if "exif" in image.info:
        image.info["exif"] = image.info["exif"][:_MAX_EXIF_BYTES]
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _open(file: bytes) -> Image.Image:
    return Image.open(strip_metadata(file), formats=_FORMATS)


def _read_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise ContextError("has an image that is not a base64 data: URL; the server fetches none")
    payload = "".join(payload.split())
    check_image_size(len(payload.rstrip("=")) * 3 // 4)
    try:
        return b64decode(payload, validate=True)
    except ValueError:
        raise ContextError("has an image whose base64 is not valid") from None
