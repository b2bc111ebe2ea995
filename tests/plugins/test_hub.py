"""`push_to_hub`, against a stand-in for the hub on the loopback interface."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

import geounlearn
from geounlearn import InputError
from tests.plugins.test_submission import write_run
from tests.tiny import save_tiny


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = [{"rfilename": name} for name in self.server.files]
        reply = {"id": "someone/model", "private": self.server.private, "siblings": files}
        self.answer(self.server.status, reply)

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        url, status = f"{constants.ENDPOINT}/someone/model", 200
        if self.path == "/api/repos/create":
            hub.created, reply, status = json.loads(body), {"url": url}, hub.status
        elif self.path == "/api/validate-yaml":  # Of the model card.
            reply = {}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            reply = {
                "files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]
            }
        else:
            parts = [part["value"] for part in map(json.loads, body.splitlines()) if part["key"] == "file"]
            hub.files |= {part["path"]: base64.b64decode(part["content"]) for part in parts}
            reply = {"commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40}
        self.answer(status, reply)

    def answer(self, status, reply):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.created, server.files, server.status, server.private = None, {}, 200, True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_of_the_stand_in")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()


def test_only_the_model_is_uploaded_and_only_when_asked(hub, tmp_path):
    model = {file.name: file.read_bytes() for file in save_tiny(tmp_path / "run").iterdir()}
    run = write_run(tmp_path / "run")
    for name in ("forget.jsonl", "train.log", "training_args.bin", "README.md"):
        (run / name).write_text("What was to be forgotten.")
    geounlearn.submit(run, out=tmp_path / "plain")
    assert hub.created is None
    out = geounlearn.submit(run, push_to_hub="someone/model", out=tmp_path / "pushed")
    assert hub.files == model and "model.safetensors" in model
    assert hub.created.get("private") is True or hub.created["visibility"] == "private"
    assert f"{constants.ENDPOINT}/someone/model" in (out / "README.md").read_text()


def test_a_failed_upload_leaves_the_command_to_be_repeated(hub, tmp_path):
    run, hub.status = write_run(save_tiny(tmp_path / "run")), 401
    with pytest.raises(InputError, match="Cannot upload to someone/model .*401"):
        geounlearn.submit(run, push_to_hub="someone/model", out=tmp_path / "out")
    with pytest.raises(InputError, match="write it as USER/NAME"):
        geounlearn.submit(run, push_to_hub="a/b/c", out=tmp_path / "out")
    assert not (tmp_path / "out").exists() and not hub.files


def test_a_repository_that_is_public_or_holds_other_weights_is_refused(hub, tmp_path):
    run, hub.private = write_run(save_tiny(tmp_path / "run")), False
    keys = {"push_to_hub": "someone/model", "out": tmp_path / "out"}
    with pytest.raises(InputError, match="^someone/model exists and is public"):
        geounlearn.submit(run, **keys)
    hub.files = {"pytorch_model.bin": b"old"}
    with pytest.raises(InputError, match="holds pytorch_model.bin"):
        geounlearn.submit(run, private=False, **keys)
    assert list(hub.files) == ["pytorch_model.bin"]
    hub.files = {"model.safetensors": b"old"}
    geounlearn.submit(run, private=False, **keys)
    assert hub.files["model.safetensors"] == (run / "model.safetensors").read_bytes()
