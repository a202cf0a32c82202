"""Images in a context."""

from os import PathLike
from pathlib import Path

from treeserve_client.wire.contexts import ContextError, check_image_size
from treeserve_client.wire.errors import quote


class ImageSource:
    """What `image` gives."""

    def __init__(self, source: Path | bytes) -> None:
        self._source = source

    def read(self) -> bytes:
        """Raises `ContextError`."""
        if isinstance(self._source, bytes):
            check_image_size(len(self._source))
            return self._source
        name = f"the image {quote(str(self._source), 200)}"
        try:
            # Reading a pipe or a device might never end.
            if not self._source.is_file():
                raise ContextError(f"has {name}, but there is no such regular file")
            check_image_size(self._source.stat().st_size, name)
            return self._source.read_bytes()
        except OSError as error:
            raise ContextError(f"has {name}, which cannot be read: {error.strerror}") from None

    def __repr__(self) -> str:
        source = self._source
        return f"image({quote(source[:20] if isinstance(source, bytes) else str(source))})"


def image(source: str | PathLike[str] | bytes) -> ImageSource:
    """An image, by its file's path or bytes. A file is read only when its context is sent."""
    return ImageSource(source if isinstance(source, bytes) else Path(source))
