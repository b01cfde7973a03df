"""Source fingerprints, which cover every byte of every image but no location or timestamp, and the checksum cache."""

import os
import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loopclip import UserError
from loopclip.bank.sources import checksums
from tests.bank.source_files import open_sources, write_files, write_tar

IMAGE_BYTES = 2**21


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def cache_new_files(monkeypatch):
    """Cache the checksums even of files that were only just written."""
    monkeypatch.setattr(checksums, "TIMESTAMP_RESOLUTION_SECONDS", -1)


def get_fingerprint(path, **options):
    return open_sources(path, **options)[""].fingerprint


def write_source(directory, source_format, image_bytes):
    directory.mkdir(exist_ok=True)
    if source_format == "parquet":
        pq.write_table(pa.table({"image": [image_bytes]}), directory / "a.parquet", compression="none")
        return
    (directory / "a.jpg").write_bytes(image_bytes)
    if source_format == "parquet_with_paths":
        pq.write_table(pa.table({"image": [{"bytes": None, "path": "a.jpg"}]}), directory / "a.parquet")
    if source_format == "tar":
        write_tar(directory / "a.tar", {"a.jpg": image_bytes})


@pytest.mark.parametrize(
    ("table", "expected_fingerprint"),
    [
        ("image,caption\na.jpg,a café\n", "cf149032da136f21894dfadf59e504dd38d731cd022b3b9ab1214fca1bb5cf8c"),
        (
            "image,label,source\na.jpg,café,x\nb.jpg,king's_cup,\n",
            "26bd5e06e556b6f39eae81c51d8ed2929ed6bdc635363a949035aa5f84e0c407",
        ),
    ],
    ids=["captions", "labels"],
)
def test_fingerprint_matches_released_value(tmp_path, table, expected_fingerprint):
    """Banks store fingerprints, and an unnamed bank's name depends on them. Never record these values again."""
    root = write_files(tmp_path / "set", ["a.jpg", "b.jpg"], {"t.csv": table, "prompts.txt": "a {c}\n"})
    assert get_fingerprint(root / "t.csv", prompts=root / "prompts.txt") == expected_fingerprint


@pytest.mark.parametrize(
    ("source_format", "file_name"),
    [("directory", ""), ("tar", "a.tar"), ("parquet", "a.parquet"), ("parquet_with_paths", "a.parquet")],
)
def test_fingerprint_changes_with_any_byte_and_survives_copying(tmp_path, source_format, file_name):
    rng = random.Random(0)
    fingerprints = set()
    image_bytes = bytearray(rng.randbytes(IMAGE_BYTES))
    for _ in range(8):
        image_bytes[rng.randrange(IMAGE_BYTES)] ^= 1
        write_source(tmp_path / "set", source_format, bytes(image_bytes))
        fingerprints.add(get_fingerprint(tmp_path / "set" / file_name))
    assert len(fingerprints) == 8
    copied_directory = shutil.copytree(tmp_path / "set", tmp_path / "copy", copy_function=shutil.copy)
    assert get_fingerprint(copied_directory / file_name) == get_fingerprint(tmp_path / "set" / file_name)


def test_checksum_is_cached_until_file_changes(tmp_path, monkeypatch, cache_new_files):
    write_source(tmp_path / "set", "directory", b"one")
    image_path = tmp_path / "set/a.jpg"
    original_fingerprint = get_fingerprint(tmp_path / "set")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", None)
        assert get_fingerprint(tmp_path / "set") == original_fingerprint
    original_stat = image_path.stat()
    while image_path.stat().st_ctime_ns == original_stat.st_ctime_ns:
        image_path.write_bytes(b"two")
        os.utime(image_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))  # as photo editors can
    assert get_fingerprint(tmp_path / "set") != original_fingerprint


def test_corrupt_cache_file_is_ignored(tmp_path):
    write_source(tmp_path / "set", "directory", b"one")
    expected = get_fingerprint(tmp_path / "set")
    (tmp_path / "cache/loopclip/checksums.sqlite").write_text("not a database" * 100)
    assert get_fingerprint(tmp_path / "set") == expected


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE files SET checksum = substr(checksum, 1, 20)",
        "UPDATE files SET checksum = 'text'",
        "UPDATE files SET checksum = NULL",
        "UPDATE files SET checksum = change_count(checksum) WHERE length(checksum) > 32",
        "UPDATE sqlite_master SET name = CAST(x'ff' AS TEXT), sql = CAST(x'ff' AS TEXT)",
    ],
)
def test_corrupt_cache_rows_are_recomputed(tmp_path, cache_new_files, statement):
    def change_count(listing_json):
        assert b'"image_count": 1' in listing_json
        return listing_json.replace(b'"image_count": 1', b'"image_count": 7')

    write_source(tmp_path / "set", "tar", b"one")
    expected = get_fingerprint(tmp_path / "set/a.tar")
    with closing(sqlite3.connect(tmp_path / "cache/loopclip/checksums.sqlite")) as database, database:
        database.create_function("change_count", 1, change_count)
        database.execute("PRAGMA writable_schema = ON")
        assert database.execute(statement).rowcount > 0
    source = open_sources(tmp_path / "set/a.tar")[""]
    assert (source.image_count, source.fingerprint) == (1, expected)


def test_shard_listing_is_cached_until_shard_or_options_change(tmp_path, monkeypatch, capsys, cache_new_files):
    def write_shard(shard_index, caption):
        members = {"a.jpg": "image", "a.txt": caption, "a.alt": "more", "a.json": '{"n": 1}'}
        write_tar(tmp_path / f"set/{shard_index}.tar", members)

    def open_shards(**options):
        return open_sources(tmp_path / "set", **options)[""]

    def summarize_scan(source):
        return source.image_count, source.caption_count, source.columns, source.fingerprint, capsys.readouterr().err

    for shard_index in range(5):
        write_shard(shard_index, f"caption {shard_index}")
    expected = summarize_scan(open_shards(caption_column="txt"))
    assert expected[:3] == (5, 5, ("n",))
    assert "5 files such as a.alt are not read" in expected[-1]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", None)
        cached_source = open_shards(caption_column="txt")
    assert summarize_scan(cached_source) == expected
    assert [record.captions for record in cached_source.iterate_records(3)] == [("caption 3",), ("caption 4",)]
    assert open_shards(caption_column="none").caption_count == 0
    with pytest.raises(UserError, match="--caption-column"):
        open_shards(caption_column="None")
    assert open_shards().caption_count == 5
    write_shard(2, " " * 20_000)
    assert open_shards(caption_column="txt").caption_count == 4
