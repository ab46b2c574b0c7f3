"""Runs Prism inside a network namespace, and relays a Unix socket to Prism's port there.

Usage: prism_relay.py SOCKET PORT COMMAND...

The launcher starts this script through `unshare`. The socket's file appears once Prism takes connections, and the
script ends when Prism does. It imports only the standard library, so that it starts at once.
"""

import asyncio
import fcntl
import os
import socket
import struct
import sys
from contextlib import suppress
from functools import partial

# These constants and the layout of `struct ifreq` are from Linux's netdevice(7).
_SIOCGIFFLAGS = 0x8913
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_IFREQ = struct.Struct("16sH22x")
_POLL_SECONDS = 0.05


def _is_up(interface: str) -> bool:
    with socket.socket() as handle:
        _, flags = _IFREQ.unpack(fcntl.ioctl(handle, _SIOCGIFFLAGS, _IFREQ.pack(interface.encode(), 0)))
    return bool(flags & _IFF_UP)


def _bring_loopback_up() -> None:
    """Turn on the loopback interface, which is down in a new namespace."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, _IFREQ.pack(b"lo", _IFF_UP))


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with suppress(ConnectionError):
        while data := await source.read(1 << 20):
            target.write(data)
            await target.drain()
    target.close()


async def _relay(port: int, from_launcher: asyncio.StreamReader, to_launcher: asyncio.StreamWriter) -> None:
    from_prism, to_prism = await asyncio.open_connection("127.0.0.1", port)
    await asyncio.gather(_copy(from_launcher, to_prism), _copy(from_prism, to_launcher))


async def _serve(socket_path: str, port: int, command: list[str]) -> int:
    """Run Prism, relay connections to it until it ends, and return its exit status."""
    prism = await asyncio.create_subprocess_exec(*command)
    while not _is_listening(port):
        if prism.returncode is not None:
            return prism.returncode
        await asyncio.sleep(_POLL_SECONDS)
    # The launcher connects as soon as it sees the file, so the file gets its name only when the socket listens.
    await asyncio.start_unix_server(partial(_relay, port), f"{socket_path}.new")
    os.rename(f"{socket_path}.new", socket_path)
    return await prism.wait()


def main() -> None:
    socket_path, port, *command = sys.argv[1:]
    # No interface is up in a new namespace. The interfaces' names would be no test, since some kernels put idle tunnel
    # devices into every namespace.
    if any(_is_up(name) for _, name in socket.if_nameindex()):
        sys.exit("error: this is not a new network namespace, so Prism was not started.")
    _bring_loopback_up()
    sys.exit(asyncio.run(_serve(socket_path, int(port), command)))


if __name__ == "__main__":
    main()
