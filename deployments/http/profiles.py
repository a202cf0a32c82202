"""Reads decision requests, and parses each calibration profile only once.

A job sends the same profile with every request, and parsing a large one holds the event loop for
over 100 ms. Skipping over it and hashing it are several times faster.
"""

import hashlib
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from treeserve_client.wire.json_input import parse_json
from treeserve_client.wire.profile import Profile
from treeserve_client.wire.request import DecisionRequest

_MAX_CACHED_BYTES = 64 * 2**20


class _Envelope(msgspec.Struct):
    calibration: msgspec.Raw = msgspec.Raw()


class _Entry(NamedTuple):
    profile: Profile
    num_bytes: int


class DecisionReader:
    def __init__(self) -> None:
        self._profiles = LRUCache[bytes, _Entry](_MAX_CACHED_BYTES, lambda entry: entry.num_bytes)

    def read(self, body: bytes | bytearray) -> DecisionRequest:
        if not (raw := _find_profile(body)):
            return DecisionRequest.from_body(body)
        digest = hashlib.sha256(raw).digest()
        # The same bytes elsewhere in the body must not be cut out in its place.
        if (entry := self._profiles.get(digest)) and body.count(raw) == 1:
            rest = parse_json(body.replace(raw, b"null"))
            return DecisionRequest.from_data(rest | {"calibration": entry.profile})
        request = DecisionRequest.from_body(body)
        if request.calibration:
            self._profiles[digest] = _Entry(request.calibration, len(raw))
        return request


def _find_profile(body: bytes | bytearray) -> bytes:
    try:
        return bytes(msgspec.json.decode(body, type=_Envelope).calibration)
    except (ValueError, RecursionError):
        return b""  # the whole body's parser explains it, or mends half an emoji
