"""A port at which the ranks of a new job can meet."""

import contextlib
import socket
from collections.abc import Iterator


@contextlib.contextmanager
def held_port() -> Iterator[int]:
    """Yields a port that the kernel hands to no other socket, and on which torch's store can still listen.

    A port that was only free a moment ago may go to any new connection while the ranks start.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield int(holder.getsockname()[1])
