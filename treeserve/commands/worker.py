"""`treeserve decide --worker`: a line out for each line in."""

from collections.abc import Iterator
from typing import BinaryIO

from treeserve.local.client import LocalClient
from treeserve_client.client import Client
from treeserve_client.wire.errors import BodyTooLargeError, DecisionError
from treeserve_client.wire.json_input import parse_json
from treeserve_client.wire.limits import MAX_BODY_BYTES
from treeserve_client.wire.request import DecisionRequest


def answer_lines(client: Client, adapter: str | None, stdin: BinaryIO, stdout: BinaryIO) -> None:
    """`adapter` answers the lines that name no `model`."""
    if isinstance(client, LocalClient):
        client.start()
    for line in _read_lines(stdin):
        stdout.write(_answer(client, adapter, line).encode() + b"\n")
        stdout.flush()


def _answer(client: Client, adapter: str | None, line: bytes) -> str:
    try:
        if len(line) > MAX_BODY_BYTES:
            raise BodyTooLargeError(f"the line is over the limit of {MAX_BODY_BYTES:,} bytes")
        request = DecisionRequest.from_data(parse_json(line, "the line"))
        keys = request.model_dump(exclude_unset=True) | {"model": request.model or adapter}
        return client.call(client.backend.decide, keys).model_dump_json()
    except DecisionError as error:
        return error.to_response().model_dump_json()


def _read_lines(stdin: BinaryIO) -> Iterator[bytes]:
    """Of a line that is too long, only the start is held."""
    while line := stdin.readline(MAX_BODY_BYTES + 1):
        rest = line
        while len(rest) > MAX_BODY_BYTES and not rest.endswith(b"\n"):
            rest = stdin.readline(MAX_BODY_BYTES + 1)
        if len(line) > MAX_BODY_BYTES or line.strip():
            yield line
