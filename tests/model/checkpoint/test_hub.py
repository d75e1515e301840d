"""Models from the hub, which is a local stand-in here, reached through the real client."""

import hashlib
import http.server
import json
import logging
import re
import shutil
import threading
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import pytest
from huggingface_hub import constants

from callwright.model.checkpoint.files import Checkpoint
from callwright.model.errors import CheckpointError
from tests.checkpoints import write_checkpoint
from tests.model.gguf_files import TINY

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.server.answers.is_set():
            return self.server.answers.wait()
        route = r"/(?:api/models/)?o/r(?:/(revision|tree|resolve)/([^/?]+)/?([^?]*))?"
        kind, revision, name = re.match(route, unquote(self.path)).groups()
        commit = COMMITS.get(revision or "main", revision)
        if (files := self.server.files.get(commit)) is None:
            return self.reply(b"", 404, **{"X-Error-Code": "RevisionNotFound"})
        if kind == "tree":
            listed = [
                {"type": "file", "path": path, "size": len(data), "oid": digest(data)}
                for path, data in files.items()
            ]
            return self.reply(json.dumps(listed).encode())
        if kind != "resolve":
            return self.reply(json.dumps({"id": "o/r", "sha": commit}).encode())
        if files[name] == b"limited":
            return self.reply(b"", 429)
        if self.command == "GET" and "Range" not in self.headers:
            self.server.downloaded.append(name)
        return self.reply(files[name], **{"X-Repo-Commit": commit, "ETag": digest(files[name])})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, data, status=200, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data * (self.command == "GET"))

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        data, server.downloaded, server.answers = TINY.read_bytes(), [], threading.Event()
        server.answers.set()
        server.files = {
            COMMITS["main"]: {
                "config.json": b"{}",
                "m-Q4_K_M.gguf": data,
                "m-Q8_0.gguf": data + b" ",
            },
            COMMITS["v1"]: {"old/Q6_K/m-Q6_K.gguf": data},
        }
        yield server
        server.answers.set()
        server.shutdown()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_only_the_chosen_file_is_downloaded_and_only_for_its_weights(hub, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    checkpoint = Checkpoint("o/r:q4_k_m")
    assert checkpoint.read_json("config.json")["hidden_size"] == 256
    assert hub.downloaded == []
    tensors = checkpoint.tensors
    assert hub.downloaded == ["m-Q4_K_M.gguf"]
    assert f"Downloading {TINY.stat().st_size / 1000:.0f}kB of o/r" in caplog.messages
    go_offline(monkeypatch)
    assert Checkpoint("o/r:Q4_K_M").tensors == tensors
    with pytest.raises(CheckpointError, match="has no Q8_0"):
        Checkpoint("o/r:Q8_0")


def test_a_new_commit_is_used_offline_only_once_it_has_the_weights(hub, monkeypatch):
    def open_offline():
        with monkeypatch.context() as patch:
            go_offline(patch)
            return Checkpoint("o/r:Q4_K_M").tensors

    old = Checkpoint("o/r:Q4_K_M").tensors
    hub.files["c" * 40] = hub.files[COMMITS["main"]] | {"README.md": b"#"}
    monkeypatch.setitem(COMMITS, "main", "c" * 40)
    planned = Checkpoint("o/r:Q4_K_M")
    assert open_offline() == old
    assert planned.tensors == open_offline() != old


def test_a_cached_model_starts_if_the_hub_never_answers(hub, monkeypatch):
    tensors = Checkpoint("hf.co/o/r", revision="v1").tensors
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    hub.answers.clear()
    assert Checkpoint("o/r", revision="v1").tensors == tensors


def test_a_hub_error_is_not_taken_for_a_damaged_tower(hub):
    hub.files[COMMITS["main"]]["mmproj-F16.gguf"] = b"limited"
    with pytest.raises(CheckpointError, match="429"):
        Checkpoint("o/r:Q4_K_M")
    hub.files[COMMITS["main"]]["mmproj-F16.gguf"] = b"damaged"
    assert "vision_config" not in Checkpoint("o/r:Q4_K_M").read_json("config.json")


def test_several_files_and_no_choice(hub):
    with pytest.raises(CheckpointError, match=r"o/r:NAME.*Q4_K_M, Q8_0"):
        Checkpoint("o/r")


def test_a_revision(hub, monkeypatch):
    tensors = Checkpoint("o/r", revision="v1").tensors
    assert hub.downloaded == ["old/Q6_K/m-Q6_K.gguf"]
    with pytest.raises(CheckpointError, match="Revision Not Found"):
        Checkpoint("o/r", revision="v2")
    with pytest.raises(CheckpointError, match="--revision is for a model on the hub"):
        Checkpoint(TINY, revision="v1")
    go_offline(monkeypatch)
    for revision in ("v1", COMMITS["v1"]):
        assert Checkpoint("o/r", revision=revision).tensors == tensors


def test_a_disk_that_is_too_small_stops_the_download_before_it_starts(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(CheckpointError, match=r"download of .*kB.*has 1\.00kB free"):
        assert Checkpoint("o/r:Q8_0").tensors
    assert hub.downloaded == []


def test_an_index_with_side_files_is_followed_at_every_start(hub, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "model", save={"max_shard_size": "600KB"})
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    first, index = min(folder.glob("model-*")).name, "model.safetensors.index.json"
    files["model.safetensors"] = files.pop(first)
    files[index] = files[index].replace(first.encode(), b"model.safetensors")
    hub.files[COMMITS["main"]] = files | {"README.md": b"#", "other.safetensors": b"unused"}
    for _ in range(2):
        assert Checkpoint("o/r").tensors.keys() == Checkpoint(folder).tensors.keys()
    assert sorted(hub.downloaded) == sorted(files)
    go_offline(monkeypatch)
    assert Checkpoint("o/r").tensors.keys() == Checkpoint(folder).tensors.keys()
