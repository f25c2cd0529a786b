"""The port at which a new job's ranks meet."""

import datetime
import errno
import socket

import pytest
from torch.distributed import TCPStore

from megatron_sdc.lab.launcher import held_port


def bind(port):
    with socket.socket() as other:
        other.bind(("127.0.0.1", port))


def test_a_port_is_taken_for_as_long_as_it_is_held():
    with held_port() as port, pytest.raises(OSError, match=rf"\[Errno {errno.EADDRINUSE}\]"):
        bind(port)
    bind(port)


@pytest.mark.parametrize("use_libuv", [True, False])
def test_torchs_store_can_listen_on_a_held_port(port, use_libuv):
    options = {"timeout": datetime.timedelta(seconds=30), "use_libuv": use_libuv}
    server = TCPStore("127.0.0.1", port, is_master=True, **options)
    server.set("key", "value")
    assert TCPStore("127.0.0.1", port, **options).get("key") == b"value"
