"""Socket options that decide what the other side sees."""

import asyncio
import fcntl
import socket
import struct
import termios
from contextlib import suppress

from shards.errors import BadOption


def listeners(host: str, port: int, count: int) -> list[socket.socket]:
    """Return a listening socket for each worker. The kernel spreads connections among them."""
    try:
        family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # Without reuse_port first, so that a port which another proxy holds is refused, not shared.
        first = socket.create_server(place, family=family, backlog=65535)
        if count == 1:
            return [first]
        with first:
            place = first.getsockname()
        return [socket.create_server(place, family=family, backlog=65535, reuse_port=True) for _ in range(count)]
    except OSError as error:
        raise BadOption(f"cannot listen on {host}:{port} ({error.strerror}); choose another with --listen") from None


def no_delay(transport: asyncio.Transport) -> None:
    with suppress(OSError, AttributeError):  # it has closed already
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def reset(transport: asyncio.Transport) -> None:
    """Close with a reset, which no client can take for the end of a reply."""
    if not transport.is_closing():
        with suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        transport.abort()


def has_unreceived(transport: asyncio.Transport) -> bool:
    """Tell whether the other side has yet to acknowledge something that was written. Only Linux can."""
    try:
        return any(fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4)))
    except (OSError, AttributeError, ValueError):
        return False
