"""TypeSafe's SDK sends images as parts of a form, beside its JSON."""

from base64 import b64encode
from collections.abc import AsyncGenerator
from typing import Any

from starlette.datastructures import FormData, Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from treeserve_client.wire.errors import InvalidRequestError, quote
from treeserve_client.wire.json_input import parse_json
from treeserve_client.wire.limits import MAX_BODY_BYTES, MAX_IMAGES

_MAX_PARTS = 1 + MAX_IMAGES


async def read_form(headers: Headers, body: bytes | bytearray) -> Any:
    """The JSON of the part `request`, with each asset's part written into it."""

    async def stream() -> AsyncGenerator[bytes]:
        yield bytes(body)

    parser = MultiPartParser(
        headers, stream(), max_files=_MAX_PARTS, max_fields=_MAX_PARTS, max_part_size=MAX_BODY_BYTES
    )
    parser.spool_max_size = MAX_BODY_BYTES  # so that no image is written to disk
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidRequestError(f"the form cannot be read: {error}") from None
    data = parse_json(await _read_part(form, "request"), "the part request")
    assets = data.get("assets") if isinstance(data, dict) else None
    named = [a for a in assets.values() if _names_part(a)] if isinstance(assets, dict) else []
    if len(named) > MAX_IMAGES:
        raise InvalidRequestError(f"there are {len(named):,} assets; the limit is {MAX_IMAGES}")
    for asset in named:
        asset["data_base64"] = b64encode(await _read_part(form, asset.pop("part"))).decode()
    return data


def _names_part(asset: object) -> bool:
    return isinstance(asset, dict) and isinstance(asset.get("part"), str)


async def _read_part(form: FormData, name: str) -> bytes:
    if (part := form.get(name)) is None:
        raise InvalidRequestError(f"the form has no part named {quote(name)}")
    if isinstance(part, str):
        return part.encode(errors="replace")
    await part.seek(0)
    return await part.read()
