"""Teachers from a mock of the Hub that serves files and cannot list them, into an empty cache."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import open_clip
import pytest
import torch
import transformers

from loopclip import UserError
from loopclip.bank.teachers.loading import load_teacher
from tests.distill import test_export_families as tiny

REPOSITORY = "someone/tiny"
TEXTS = ["a dog", "two red rings."]


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.requested_paths.append(self.path)
        filename = self.path.partition(f"/{REPOSITORY}/resolve/")[2].partition("/")[2]
        path = self.server.directory / filename
        status, headers = self.server.failures.get(filename, (200 if path.is_file() else 404, {}))
        content = path.read_bytes() if status == 200 else b""
        if status == 200:
            headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": "0" * 40}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `hub.directory` as REPOSITORY. `hub.failures` maps a filename to a status and headers."""
    server = HTTPServer(("127.0.0.1", 0), FileHandler)
    server.directory = tmp_path / "repository"
    server.directory.mkdir()
    server.failures = {}
    server.requested_paths = []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    torch.manual_seed(0)
    yield server
    server.shutdown()
    server.server_close()


def save_open_clip_siglip(directory):
    tiny.save_siglip_teacher(directory)
    config = json.loads((directory / "open_clip_config.json").read_text())
    config["model_cfg"]["text_cfg"]["hf_tokenizer_name"] = REPOSITORY
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    return f"hf-hub:{REPOSITORY}"


def save_sharded_transformers_clip(directory):
    tiny.save_transformers_teacher(directory, "CLIP")
    model = transformers.AutoModel.from_pretrained(directory)
    model.save_pretrained(directory, max_shard_size="100KB")
    (directory / "model.safetensors").unlink(missing_ok=True)
    return f"hf:{REPOSITORY}"


def encode_texts(spec):
    teacher = load_teacher(spec)
    return teacher.encode_text(teacher.tokenizer(TEXTS))


@pytest.mark.parametrize("save_model", [save_open_clip_siglip, save_sharded_transformers_clip])
def test_teacher_downloads_without_listing_and_then_loads_offline(hub, save_model, monkeypatch):
    spec = save_model(hub.directory)
    expected = encode_texts(str(hub.directory))
    torch.testing.assert_close(encode_texts(spec), expected)
    assert [path for path in hub.requested_paths if "/resolve/" not in path] == []
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    torch.testing.assert_close(encode_texts(spec), expected)


def test_refused_tokenizer_file_is_not_treated_as_absent(hub):
    spec = save_open_clip_siglip(hub.directory)
    hub.failures["special_tokens_map.json"] = (403, {})
    with pytest.raises(UserError, match=r"HTTP 403 for .*special_tokens_map\.json"):
        load_teacher(spec)


def test_gated_model_error_gives_reason_and_login_command(hub):
    headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access to this model is restricted."}
    hub.failures["config.json"] = (401, headers)
    with pytest.raises(UserError, match=r"HTTP 401.*is restricted\..*accept its terms.*hf auth login"):
        load_teacher(f"hf:{REPOSITORY}")


@pytest.mark.parametrize("spec", ["laion2b", f"hf-hub:{REPOSITORY}", f"hf:{REPOSITORY}", f"timm:{REPOSITORY}"])
def test_offline_error_names_the_variable(hub, spec, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="Unset HF_HUB_OFFLINE"):
        load_teacher(spec)


def test_bpe_tokenizer_is_built_once_and_not_shared_with_callers(teacher):
    first = load_teacher(teacher).tokenizer
    first.context_length = 5
    second = load_teacher(teacher).tokenizer
    assert second.bpe_ranks is first.bpe_ranks
    assert torch.equal(second(TEXTS), open_clip.get_tokenizer(teacher)(TEXTS))
