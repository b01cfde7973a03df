"""Completed parts survive errors and edits, and skipped images are retried. All images are synthetic."""

import errno
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

import loopclip
from loopclip import UserError
from loopclip.bank.images import UnreadableImageError
from loopclip.bank.write import commit, preprocessing, tasks
from tests.bank.synthetic_sources import (
    add_to_bank,
    count_samples,
    count_teacher_inputs,
    encode_image,
    select_values,
    write_caption_table,
    write_images,
)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(tasks, "SMALL_PART_SIZE", 8)


def assert_same_samples(actual, expected):
    for query in ("SELECT key || split FROM samples ORDER BY row", "SELECT key || text FROM captions ORDER BY 1"):
        assert select_values(actual, query) == select_values(expected, query)
    rows = expected.get_split_rows("train")
    for view_index in range(expected.revision.views):
        for kind in ("pooled", "layers") if view_index < expected.layer_view_count else ("pooled",):
            features = [bank.read_features(kind, rows, view_index) for bank in (actual, expected)]
            assert np.allclose(*features, atol=5e-3, rtol=5e-3)
    query = "SELECT embedding FROM caption_embeddings ORDER BY key"
    assert np.allclose(select_values(actual, query), select_values(expected, query), atol=5e-3)
    assert sorted(path.name for path in actual.root.iterdir()) == sorted(path.name for path in expected.root.iterdir())


def fail_reads(monkeypatch, file_names, reason):
    """Make extraction fail to read `file_names`, as if they had become unreadable after they were fingerprinted."""
    read_bytes = preprocessing.read_image_bytes

    def read_or_fail(path):
        if path.name in file_names:
            raise UnreadableImageError(reason)
        return read_bytes(path)

    monkeypatch.setattr(preprocessing, "read_image_bytes", read_or_fail)


@pytest.mark.parametrize(("name", "correction"), [(None, "repair"), (None, "other path"), ("named", "omit")])
def test_corrupt_evaluation_set_keeps_finished_extraction(build, tmp_path, monkeypatch, name, correction):
    table = write_caption_table(write_images(tmp_path / "photos", range(20)))
    evals = {"test": write_images(tmp_path / "eval", range(50, 56))}
    for index in range(3):
        (tmp_path / f"eval/{index:03}.png").write_text("<html>")
    counts = count_teacher_inputs(monkeypatch)
    for _ in range(2):
        with pytest.raises(UserError, match="Over a third of the 6 images"):
            build(tmp_path, data=table, evals=evals, name=name)
        assert counts == {"images": 23, "texts": 20}
    directory = tmp_path / ("eval" if correction == "repair" else "other")
    evals = {} if correction == "omit" else {"test": write_images(directory, range(50, 56))}
    bank = build(tmp_path, data=table, evals=evals, name=name)
    assert counts == {"images": 26 if evals else 23, "texts": 20}
    assert build(tmp_path, data=table, evals=evals, name=name).content_hash == bank.content_hash
    assert [path.parent for path in tmp_path.glob("banks/*/manifest.json")] == [bank.root]
    assert_same_samples(bank, build(tmp_path / "fresh", data=table, evals=evals))


@pytest.mark.parametrize("command", ["named build", "unnamed build", "add"])
def test_image_added_after_interruption_continues_extraction(build, tmp_path, monkeypatch, command):
    monkeypatch.setattr(tasks, "SMALL_PART_SIZE", 6)

    def run_command(home, **options):
        if command == "add":
            return add_to_bank(home / "banks/named", data=table, **options)
        return build(home, data=table, views=3, name="named" if command == "named build" else None, **options)

    if command == "add":
        build(tmp_path / "home", data=write_images(tmp_path / "first", range(100, 103)), views=3, name="named")
        shutil.copytree(tmp_path / "home", tmp_path / "fresh")
    table = write_caption_table(write_images(tmp_path / "photos", range(16), first_index=2))
    counts = count_teacher_inputs(monkeypatch)
    assert run_command(tmp_path / "home", job="0/2") is None
    assert counts["texts"] == 12
    for first_index in (1, 0):  # each shifts every part's boundaries
        write_caption_table(write_images(tmp_path / "photos", [50 + first_index], first_index))
        bank = run_command(tmp_path / "home", job="0/2" if first_index else None)
    assert counts == {"images": 18 * 3, "texts": 18}
    assert_same_samples(bank, run_command(tmp_path / "fresh"))


def test_corrupt_unfinished_part_is_not_reused(build, tmp_path):
    directory = write_images(tmp_path / "photos", range(16))
    assert build(tmp_path, data=directory, name="named", job="0/3") is None
    path = next(tmp_path.glob("banks/named/*/part-000-000000/view0_pooled/c*"))
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(UserError, match="other settings or data"):
        build(tmp_path, data=write_images(tmp_path / "other", range(50, 55)), name="named")
    write_images(directory, [99], first_index=16)
    assert_same_samples(build(tmp_path, data=directory, name="named"), build(tmp_path, data=directory, name="fresh"))


def test_completion_records_left_after_commit_move_no_committed_part(build, tmp_path, monkeypatch):
    bank = build(tmp_path, data=write_images(tmp_path / "first", range(5)))
    with monkeypatch.context() as patch:
        patch.setattr(commit.CompletedParts, "clear", lambda _: None)
        add_to_bank(bank, data=write_images(tmp_path / "second", range(5, 10)))
    assert loopclip.verify_bank(bank=loopclip.revert_bank(bank=bank)) == []


@pytest.mark.parametrize("reason", ["missing file", "server busy: HTTP 503", "empty file"])
def test_repeat_retries_skipped_images(build, tmp_path, monkeypatch, reason):
    directory = write_images(tmp_path / "photos", range(12))
    (directory / "corrupt.png").write_text("<html>")
    with monkeypatch.context() as patch:
        fail_reads(patch, {"001.png", "009.png"}, reason)
        assert count_samples(build(tmp_path, data=directory)) == 10
    counts = count_teacher_inputs(monkeypatch)
    for _ in range(2):
        bank = build(tmp_path, data=directory)
        assert (bank.revision_number, count_samples(bank), counts["images"]) == (2, 12, 2)
        assert select_values(bank, "SELECT key FROM skipped") == ["photos/corrupt.png"]


def test_repeat_retries_after_too_many_skipped_images(build, tmp_path, monkeypatch):
    directory = write_images(tmp_path / "photos", range(16))
    counts = count_teacher_inputs(monkeypatch)
    with monkeypatch.context() as patch:
        fail_reads(patch, {f"{index:03}.png" for index in range(4, 12)}, "server busy: HTTP 429")
        with pytest.raises(UserError, match=r"Over a third.*429"):
            build(tmp_path, data=directory)
    bank = build(tmp_path, data=directory)
    assert (bank.revision_number, count_samples(bank), counts["images"]) == (1, 16, 16)


def test_busy_server_removes_no_stored_image(build, tmp_path, monkeypatch):
    bank = build(tmp_path, data=write_images(tmp_path / "photos", range(8)))
    (tmp_path / "photos/new.png").write_bytes(encode_image(99))
    fail_reads(monkeypatch, {"001.png"}, "server busy: HTTP 503")
    assert count_samples(add_to_bank(bank, data=tmp_path / "photos")) == 9


def test_full_disk_during_teacher_copy_leaves_nothing(build, tmp_path, monkeypatch):
    def write_until_full(state_dict, path, metadata):
        path.write_bytes(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    directory = write_images(tmp_path / "photos", range(5))
    with monkeypatch.context() as patch:
        patch.setattr("loopclip.bank.teachers.base.save_file", write_until_full)
        with pytest.raises((OSError, UserError), match="No space left"):
            build(tmp_path, data=directory, name="named")
    assert not (tmp_path / "banks/named").exists()
    assert loopclip.verify_bank(bank=build(tmp_path, data=directory, name="named")) == []


def test_samples_record_size_of_upright_original(build, tmp_path, monkeypatch):
    # Every large image is then downscaled.
    monkeypatch.setattr(preprocessing, "compute_holdout_rank_bound", lambda _: 0)
    monkeypatch.setattr(preprocessing, "MIN_INPUT_SIDE", 32)
    directory = write_images(tmp_path / "photos", range(3))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image = Image.open(directory / "000.png")
    image.resize((301, 200)).save(directory / "large.png")
    image.resize((1301, 1100)).save(directory / "large-reduced.jpg")
    image.resize((1201, 1030)).save(directory / "large-rotated.jpg", exif=exif)
    bank = build(tmp_path, data=directory, layers="none")
    rows = loopclip.bank_sql("SELECT row, width, height FROM samples WHERE key LIKE '%large%' ORDER BY key", bank=bank)
    assert [(row["width"], row["height"]) for row in rows] == [(1301, 1100), (1030, 1201), (301, 200)]
    stored_images = map(bank.decode_image, bank.read_encoded_images(np.array([row["row"] for row in rows])))
    assert [min(image.size) for image in stored_images] == [64, 64, 64]
