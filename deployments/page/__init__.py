"""The page at `/`: static files, which call the same routes as any other client."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse

_FOLDER = Path(__file__).parent
PAGE_FILES = {f"/page/{f.name}": f for f in _FOLDER.iterdir() if f.suffix in (".js", ".css")}
PAGE_FILES["/"] = _FOLDER / "index.html"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def add_files(api: FastAPI, files: Mapping[str, Path]) -> None:
    for path, file in files.items():
        api.add_route(path, partial(_send_file, file), ["GET"], file.name, include_in_schema=False)


async def _send_file(file: Path, _: Request) -> Response:
    return FileResponse(file, headers=_HEADERS)
