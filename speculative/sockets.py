"""The ZeroMQ sockets between targets and drafters. They reconnect by themselves.

Messages are pickles, so only a peer with the drafter's key gets one through. That key is the
public half of a CURVE pair, which the handshake proves and never sends.
"""

from typing import TypeAlias, cast

import zmq

from speculative.protocol import DrafterAddress

Socket: TypeAlias = zmq.Socket[bytes]

# A peer that is frozen or cut off is hung up on after this long.
_SILENCE_MS = 3000


def listen(host: str, runs_ahead: bool) -> tuple[Socket, DrafterAddress]:
    socket = _open(zmq.ROUTER)
    key, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_server = True
    socket.ipv6 = ":" in host
    socket.bind(f"tcp://[{host}]:*" if socket.ipv6 else f"tcp://{host}:*")
    return socket, DrafterAddress(socket.getsockopt_string(zmq.LAST_ENDPOINT), key, runs_ahead)


def connect(address: DrafterAddress) -> Socket:
    socket = _open(zmq.DEALER)
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey = address.key
    socket.ipv6 = "[" in address.endpoint
    socket.immediate = True  # so it is writable only while it is connected
    socket.connect(address.endpoint)
    return socket


def get_events(socket: Socket) -> int:
    """Quicker than a poll."""
    return cast(int, socket.getsockopt(zmq.EVENTS))


def _open(kind: int) -> Socket:
    socket = zmq.Context[Socket].instance().socket(kind)
    socket.linger = 0
    socket.heartbeat_ivl, socket.heartbeat_timeout = _SILENCE_MS // 3, _SILENCE_MS
    return socket
