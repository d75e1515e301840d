"""The response store, on real Valkey servers."""

import pytest
import valkey

from callwright.serve.api.responses.store import Entry
from callwright.serve.api.responses.valkey_backend import ValkeyBackend
from callwright.serve.errors import StoreDownError
from tests.deploy.programs import valkey_server
from tests.servers import free_port


def test_after_a_failover_it_writes_to_the_new_primary(tmp_path):
    """A link stands for the endpoint that a managed store points at its primary."""
    ports, sockets = (free_port(), free_port()), (tmp_path / "old", tmp_path / "new")
    (endpoint := tmp_path / "primary").symlink_to(sockets[0])
    backend, entry = ValkeyBackend(f"unix://{endpoint}", 1), Entry("{}", "[]", {"item": "{}"})
    with (
        valkey_server(ports[0], "--unixsocket", sockets[0], "--dir", tmp_path),
        valkey_server(ports[1], "--unixsocket", sockets[1], "--dir", tmp_path),
    ):
        backend.put("before", entry)
        valkey.Valkey("127.0.0.1", ports[0]).replicaof("127.0.0.1", ports[1])
        with pytest.raises(StoreDownError, match="ReadOnlyError"):
            backend.check()
        assert backend.get("absent") is None  # which leaves a connection to the old one
        endpoint.unlink()
        endpoint.symlink_to(sockets[1])
        backend.put("after", entry)
        assert ValkeyBackend(f"unix://{sockets[1]}", 1).get("after") == entry
