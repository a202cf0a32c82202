"""The page at `/`: static files, which call the same routes as any other client."""

from collections.abc import Awaitable, Callable
from importlib import resources

from fastapi import FastAPI, Request, Response

_SCRIPTS = [file.name for file in resources.files(__name__).iterdir() if file.name.endswith(".js")]
PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
} | {f"/page/{name}": (name, "text/javascript") for name in _SCRIPTS}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def add_page(api: FastAPI) -> None:
    for path, (name, media_type) in PAGE_FILES.items():
        api.add_route(path, _serve(name, media_type), ["GET"], include_in_schema=False)


def _serve(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = resources.files(__name__).joinpath(name).read_bytes()

    async def send_file(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return send_file
