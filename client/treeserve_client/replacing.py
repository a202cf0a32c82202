"""Writing a file so that no reader finds half of it, and the old one stays until then."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast
from uuid import uuid4


@contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[BinaryIO]:
    """Gives a new file, which takes the place of `path` if the block ends without an error."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    path.parent.stat()  # so that a missing folder is named, and not the draft
    mode = "wb" if draft else "xb"  # only a named draft can be left from an earlier run
    draft = draft or path.with_name(f".{uuid4().hex}.new")
    try:
        with cast(BinaryIO, draft.open(mode)) as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
