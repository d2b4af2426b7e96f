"""Socket options that decide what the other side sees."""

import asyncio
import fcntl
import resource
import select
import socket
import struct
import termios
from contextlib import suppress

from shards.errors import BadOption

_MOST_DESCRIPTORS = 1 << 20
_ANY = ("0.0.0.0", "::")


def raise_descriptor_limit() -> None:
    """Each stream takes two. macOS has no hard limit, and yet refuses a soft one over `kern.maxfilesperproc`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    while soft != resource.RLIM_INFINITY and wanted > soft:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
        wanted = wanted * 7 // 8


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


def reaches(host: str, port: int, listener: socket.socket) -> bool:
    """Tell whether a connection to this address could come to `listener`, under whatever name."""
    own_host, own_port = listener.getsockname()[:2]
    if port != own_port:
        return False
    with suppress(OSError):
        for *_, place in socket.getaddrinfo(host, port, listener.family, socket.SOCK_STREAM):
            if place[0] == own_host or place[0] in _ANY:
                return True
            if own_host in _ANY:
                with suppress(OSError), socket.socket(listener.family) as probe:
                    probe.bind((place[0], 0))  # which only an address of this machine allows
                    return True
    return False


def reset(transport: asyncio.Transport) -> None:
    """Close with a reset, which no client can take for the end of a reply."""
    if not transport.is_closing():
        with suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        transport.abort()


def half_close(transport: asyncio.Transport) -> None:
    """Send a FIN and go on reading. `write_eof` cannot do that under TLS."""
    with suppress(OSError, AttributeError, ValueError):  # it has closed already
        borrowed = socket.socket(fileno=transport.get_extra_info("socket").fileno())
        try:
            borrowed.shutdown(socket.SHUT_WR)
        finally:
            borrowed.detach()


def is_readable(transport: asyncio.Transport) -> bool:
    """Tell whether it is closing, or data or the connection's end waits in the kernel."""
    if transport.is_closing():
        return True
    poll = select.poll()
    poll.register(transport.get_extra_info("socket").fileno(), select.POLLIN)
    return bool(poll.poll(0))


def was_reset(transport: asyncio.Transport) -> bool:
    """The loop cannot tell, once it has read to the end."""
    if transport.is_closing():
        return True
    return bool(transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))


def is_delivered(transport: asyncio.Transport) -> bool:
    """Tell whether the other side has acknowledged all that was written. Other systems than Linux know less."""
    if transport.get_write_buffer_size():
        return False
    try:
        return not any(fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4)))
    except (OSError, AttributeError, ValueError):
        return True
