"""A tokenizer's files come from a stand-in for the Hub, which fails on request."""

import hashlib
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.hf_api
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

import streamds as sds
from streamds.errors import StreamdsError
from streamds.text import load_tokenizer
from streamds.text.tokenizers.files import hub_templates
from streamds.text.tokenizers.loading import _read_files
from tests.text.samples import sample


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rpartition("/")[2]
        body = self.server.files.get(name.partition("?")[0], "").encode()
        status = self.server.faults.get(name) or self.server.faults.get("*") or (200 if body else 404)
        self.send_response(status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        if status == 404 and not self.server.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        config = json.dumps({"eos_token": "<stop>"})
        server.files = {"tokenizer.json": sample("gpt2").to_str(), "tokenizer_config.json": config}
        server.faults, server.model = {}, f"lab/{uuid.uuid4().hex}"
        server.is_mirror = False  # A mirror's 404 does not say what is missing.
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def end_token(name):
    _read_files.cache_clear()
    tokenizer = load_tokenizer(name)
    return tokenizer.decode([tokenizer.eos_id])


@pytest.mark.parametrize("status", [401, 403, 429, 503])
@pytest.mark.parametrize("file", ["tokenizer_config.json", "config.json", "chat_template.jinja"])
def test_a_file_that_cannot_be_fetched_is_not_taken_for_absent(hub, file, status):
    hub.faults = {file: status}
    with pytest.raises(StreamdsError, match=f"Cannot fetch {file} .*{status}"):
        end_token(hub.model)
    hub.faults = {}
    assert end_token(hub.model) == "<stop>"


def test_a_hub_name_has_its_additional_chat_templates_also_offline(hub, monkeypatch):
    loop = "{% for m in messages %}{{ m.content }}<stop>{% endfor %}"
    listing = [{"type": "file", "path": "additional_chat_templates/tool_use.jinja", "size": 1, "oid": "0"}]
    hub.files |= {"chat_template.jinja": loop, "tool_use.jinja": "{{ tools[0].name }}:" + loop}
    hub.files["additional_chat_templates"] = json.dumps(listing)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", constants.ENDPOINT)
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    rows = sds.from_rows([{"messages": messages, "tools": tools} for tools in ([], [{"name": "add"}])])
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        hub_templates.cache_clear()
        texts = [
            load_tokenizer(hub.model).decode(r["input_ids"]) for r in rows.tokenize(hub.model, messages="messages")
        ]
        assert [text.replace(" ", "") for text in texts] == ["Q<stop>A<stop>", "add:Q<stop>A<stop>"]


def test_a_mirror_s_plain_404_means_absent(hub):
    hub.is_mirror = True
    assert end_token(hub.model) == "<stop>"


def test_a_full_cache_outlasts_an_outage(hub):
    assert end_token(hub.model) == "<stop>"
    hub.faults = {"*": 503}
    assert end_token(hub.model) == "<stop>"


def test_a_link_to_a_config_that_is_gone_is_an_error(tmp_path):
    sample("gpt2").save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").symlink_to(tmp_path / "gone")
    with pytest.raises(StreamdsError, match=r"Cannot read tokenizer_config\.json"):
        load_tokenizer(tmp_path)
