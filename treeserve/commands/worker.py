"""`treeserve decide --worker`: a line out for each line in."""

import asyncio
from collections.abc import Iterator
from typing import BinaryIO

from treeserve.backend import Backend
from treeserve_client.wire.errors import BodyTooLargeError, DecisionError
from treeserve_client.wire.json_input import parse_json
from treeserve_client.wire.limits import MAX_BODY_BYTES
from treeserve_client.wire.request import DecisionRequest


def answer_lines(
    runner: asyncio.Runner, backend: Backend, adapter: str | None, stdin: BinaryIO, stdout: BinaryIO
) -> None:
    """`adapter` answers the lines that name no `model`."""
    runner.run(backend.start())
    for line in _read_lines(stdin):
        stdout.write(runner.run(_answer(backend, adapter, line)).encode() + b"\n")
        stdout.flush()


async def _answer(backend: Backend, adapter: str | None, line: bytes) -> str:
    try:
        if len(line) > MAX_BODY_BYTES:
            raise BodyTooLargeError(f"the line is over the limit of {MAX_BODY_BYTES:,} bytes")
        request = DecisionRequest.from_data(parse_json(line, "the line"))
        keys = request.model_dump(exclude_unset=True) | {"model": request.model or adapter}
        return (await backend.decide(keys)).model_dump_json()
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
