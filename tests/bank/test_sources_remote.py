"""Sources at URLs, against servers on loopback: moto for S3, and mocks of the read APIs of GCS and the Hub."""

import os
import tarfile
import threading
from functools import cache

import flask
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer
from werkzeug.serving import make_server

from loopclip import UserError
from loopclip.bank import remote
from loopclip.bank.images import read_image_bytes
from tests.bank.source_files import open_sources

ROOT_URLS = ("s3://data", "gs://data", "hf://datasets/someone/data")


@pytest.fixture(scope="module")
def local_directory(scenes, tmp_path_factory):
    """A directory with one data set in four formats, which each server mirrors."""
    local_directory = tmp_path_factory.mktemp("bucket")
    images = sorted((scenes / "test").iterdir())[:6]
    for index, image in enumerate(images):
        (local_directory / "folder" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        (local_directory / "folder" / "ab"[index % 2] / image.name).write_bytes(image.read_bytes())
        (local_directory / "shards").mkdir(exist_ok=True)
        with tarfile.open(local_directory / "shards" / f"{index // 3}.tar", "a") as tar:
            tar.add(image, image.name)
    (local_directory / "folder" / "t.csv").write_text(
        "image,caption\n" + "".join(f"a/{image.name},x\n" for image in images[::2])
    )
    pq.write_table(
        pa.table({"image": [image.read_bytes() for image in images]}), local_directory / "folder" / "p.parquet"
    )
    return local_directory


def create_mock_storage_app(local_directory):
    app = flask.Flask(__name__)
    sizes = {
        path.relative_to(local_directory).as_posix(): path.stat().st_size
        for path in local_directory.rglob("*")
        if path.is_file()
    }

    def list_objects(prefix, recursive):
        """Return the files and the directories whose names start with `prefix`."""
        names = [name.removeprefix(prefix) for name in sorted(sizes) if name.startswith(prefix)]
        files = [prefix + name for name in names if recursive or "/" not in name]
        directories = {f"{prefix}{name.partition('/')[0]}/" for name in names if "/" in name and not recursive}
        return files, sorted(directories)

    def describe_gcs_object(name):
        return {"kind": "storage#object", "bucket": "data", "name": name, "size": str(sizes[name])}

    @app.get("/download/storage/v1/b/data/o/<path:name>")
    @app.get("/datasets/someone/data/resolve/main/<path:name>")
    def get_content(name):
        return flask.send_from_directory(local_directory, name)

    @app.get("/storage/v1/b/data/o/<path:name>")
    def get_gcs_info(name):
        return describe_gcs_object(name) if name in sizes else flask.abort(404)

    @app.get("/storage/v1/b/data/o")
    def list_gcs_objects():
        files, directories = list_objects(flask.request.args.get("prefix", ""), not flask.request.args.get("delimiter"))
        return {"kind": "storage#objects", "items": list(map(describe_gcs_object, files)), "prefixes": directories}

    @app.get("/api/datasets/someone/data")
    def get_hub_info():
        return {"id": "someone/data"}

    @app.get("/api/datasets/someone/data/tree/main")
    @app.get("/api/datasets/someone/data/tree/main/<path:directory>")
    def list_hub_tree(directory=""):
        files, directories = list_objects(
            directory and f"{directory}/", flask.request.args.get("recursive", "").lower() == "true"
        )
        entries = [{"type": "file", "path": name, "size": sizes[name], "oid": "0"} for name in files]
        entries += [{"type": "directory", "path": name[:-1], "oid": "0"} for name in directories]
        return entries or ("", 404, {"X-Error-Code": "EntryNotFound"})

    return app


@pytest.fixture(scope="module", autouse=True)
def servers(local_directory):
    s3_server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    mock_server = make_server("127.0.0.1", 0, create_mock_storage_app(local_directory), threaded=True)
    s3_server.start()
    threading.Thread(target=mock_server.serve_forever, daemon=True).start()
    mock_url = f"http://127.0.0.1:{mock_server.port}"
    settings = {
        "s3": {"endpoint_url": "http://{}:{}".format(*s3_server.get_host_and_port()), "key": "test", "secret": "test"},
        "gs": {"endpoint_url": mock_url, "token": "anon", "project": "test"},
        "hf": {"endpoint": mock_url, "token": False},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # this hub is on loopback
        patch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)  # a huge setting overflows its client
        for protocol, protocol_settings in settings.items():
            patch.setitem(fsspec.config.conf, protocol, protocol_settings)
        # No client may look for credentials or a control plane anywhere else.
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        filesystem = fsspec.filesystem("s3")
        filesystem.mkdir("data")
        filesystem.put(f"{local_directory}/", "data", recursive=True)
        yield
    s3_server.stop()
    mock_server.shutdown()


@pytest.fixture(scope="module")
def get_local_bank(local_directory, build, tmp_path_factory):
    """Return a function that builds the bank of a local source, once for all servers."""
    return cache(lambda source: build(tmp_path_factory.mktemp("home"), data=f"{local_directory}/{source}"))


@pytest.mark.parametrize("root_url", ROOT_URLS)
@pytest.mark.parametrize("source", ["folder", "folder/t.csv", "folder/p.parquet", "shards/{0..1}.tar", "shards"])
def test_url_gives_same_bank_as_local_copy(get_local_bank, build, tmp_path, root_url, source):
    remote_bank = build(tmp_path, data=f"{root_url}/{source}")
    assert remote_bank.content_hash == get_local_bank(source).content_hash
    assert len(remote_bank.get_split_rows("train")) >= 2


@pytest.mark.parametrize("root_url", ROOT_URLS)
def test_missing_object_error_names_url(root_url):
    with pytest.raises(UserError, match=rf"{root_url}/none\.tar"):
        open_sources(f"{root_url}/none.tar")


def test_iterate_records_starts_at_any_index(local_directory):
    source = open_sources(local_directory / "shards")[""]
    keys = [record.key for record in source.iterate_records()]
    actual = [[record.key for record in source.iterate_records(start)] for start in range(6)]
    assert actual == [keys[start:] for start in range(6)]


def test_s3_directory_is_read_without_listing_scans_or_head_requests(local_directory, monkeypatch):
    """fsspec's scan of a cached listing for each file made a flat directory quadratic."""
    filesystem_class = type(fsspec.filesystem("s3"))
    original_info = filesystem_class._info
    original_scan = filesystem_class._ls_from_cache
    looked_up_paths = []

    def record_scan(filesystem, path):
        looked_up_paths.append(path)
        return original_scan(filesystem, path)

    async def record_info(filesystem, path, *args, **kwargs):
        looked_up_paths.append(path)
        return await original_info(filesystem, path, *args, **kwargs)

    monkeypatch.setattr(filesystem_class, "_ls_from_cache", record_scan)
    monkeypatch.setattr(filesystem_class, "_info", record_info)
    source = open_sources("s3://data/folder/a")[""]
    actual = {record.key: read_image_bytes(record.image) for record in source.iterate_records()}
    assert actual == {path.name: path.read_bytes() for path in (local_directory / "folder/a").iterdir()}
    assert not [path for path in looked_up_paths if path.rpartition("/")[2] in actual]


def test_forked_workers_use_no_storage_client(build, tmp_path, monkeypatch):
    """gcsfs calls gRPC, which hangs in a fork."""
    parent_pid = os.getpid()
    original_read_file = remote.read_file

    def read_file_in_parent(path, size):
        assert os.getpid() == parent_pid
        return original_read_file(path, size)

    monkeypatch.setattr(remote, "read_file", read_file_in_parent)
    monkeypatch.setattr("loopclip.bank.write.workers.should_fork_workers", lambda _: True)
    assert len(build(tmp_path, data="gs://data/folder").get_split_rows("train")) >= 2


def test_open_splits_sees_object_added_in_same_process():
    filesystem = fsspec.filesystem("s3", skip_instance_cache=True)
    for expected_count in (1, 2):
        filesystem.pipe(f"data/growing/{expected_count}.png", b"content")
        assert open_sources("s3://data/growing")[""].image_count == expected_count
