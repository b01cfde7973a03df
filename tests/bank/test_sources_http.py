"""HTTP error statuses, from a server on loopback."""

import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from PIL import Image

from loopclip import UserError
from loopclip.bank.images import UnreadableImageError, is_transient_reason, read_image_bytes
from loopclip.bank.sources.filesystem import to_absolute_path
from loopclip.bank.sources.prefetch import download_images
from tests.bank.source_files import open_sources


class StatusHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        status = self.server.statuses.get(self.path, 200)
        if status is None:  # drop the connection
            return
        body = self.server.files.get(self.path, b"") if status == 200 else b""
        self.send_response(status if self.path in self.server.files else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), StatusHandler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.statuses = {}
    server.files = {"/table.csv": b"image,caption\nred.png,red\nblue.png,blue\n"}
    for color in ("red", "blue"):
        buffer = io.BytesIO()
        Image.new("RGB", (8, 8), color).save(buffer, "PNG")
        server.files[f"/{color}.png"] = buffer.getvalue()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setitem(fsspec.config.conf, "http", {"retries": 0})
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("status", "expected_reason"),
    [
        (404, "missing file"),
        (410, "missing file"),
        (403, "unreadable file: HTTP 403"),
        (429, "server busy: HTTP 429"),
        (503, "server busy: HTTP 503"),
    ],
)
def test_read_image_bytes_reports_http_status(server, status, expected_reason):
    server.statuses["/red.png"] = status
    with pytest.raises(UnreadableImageError, match=f"^{expected_reason}$"):
        read_image_bytes(to_absolute_path(f"{server.url}/red.png"))
    assert is_transient_reason(expected_reason)
    assert not is_transient_reason("empty file")


def test_read_image_bytes_stops_on_dropped_connection(server):
    server.statuses["/red.png"] = None
    with pytest.raises(UserError, match="Repeat the command"):
        read_image_bytes(to_absolute_path(f"{server.url}/red.png"))


@pytest.mark.parametrize("busy_paths", [["/red.png"], ["/red.png", "/blue.png"], ["/table.csv"]])
def test_open_splits_computes_no_fingerprint_from_busy_server(server, busy_paths):
    server.statuses = dict.fromkeys(busy_paths, 503)
    with pytest.raises(UserError, match="HTTP 503"):
        open_sources(f"{server.url}/table.csv")


def test_download_images_returns_bytes_or_error(server):
    source = open_sources(f"{server.url}/table.csv")[""]
    server.statuses["/red.png"] = 429
    actual = [(record.image, error and str(error)) for record, error in download_images(source.iterate_records())]
    assert actual == [(server.files["/blue.png"], None), (b"", "server busy: HTTP 429")]
