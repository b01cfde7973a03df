"""Without `force`, a command replaces only its own unedited output."""

import pytest

from loopclip import UserError
from loopclip.runtime.output_files import OUTPUT_HASHES_FILENAME, write_output_directory, write_output_file


def write_file(path, text, command="report", force=False):
    with write_output_file(path, command, force) as temporary_path:
        temporary_path.write_text(text)


def write_directory(output_directory, files, **options):
    with write_output_directory(output_directory, "export", **options) as staging_directory:
        for name, text in files.items():
            (staging_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).write_text(text)


def test_unedited_output_is_replaced_after_its_directory_moves(tmp_path):
    write_file(tmp_path / "a" / "out.html", "first")
    (tmp_path / "a").rename(tmp_path / "b")
    write_file(tmp_path / "b" / "out.html", "second")
    assert (tmp_path / "b" / "out.html").read_text() == "second"
    assert {path.name for path in (tmp_path / "b").iterdir()} == {"out.html", OUTPUT_HASHES_FILENAME}


@pytest.mark.parametrize("scenario", ["edited", "other command", "hashes deleted", "hashes corrupt"])
def test_edited_or_unrecorded_file_requires_force(tmp_path, scenario):
    path = tmp_path / "out.html"
    write_file(path, "first", "embed" if scenario == "other command" else "report")
    if scenario == "edited":
        path.write_text("First")
    elif scenario == "hashes deleted":
        (tmp_path / OUTPUT_HASHES_FILENAME).unlink()
    elif scenario == "hashes corrupt":
        (tmp_path / OUTPUT_HASHES_FILENAME).write_bytes(b'\xff\n3\n["report", "out.h')
    original_text = path.read_text()
    with pytest.raises(UserError, match="--force"):
        write_file(path, "second")
    assert path.read_text() == original_text
    write_file(path, "second", force=True)
    write_file(path, "third")
    assert path.read_text() == "third"


def test_failed_write_preserves_existing_file(tmp_path):
    write_file(tmp_path / "out.html", "first")
    with pytest.raises(ZeroDivisionError), write_output_file(tmp_path / "out.html", "report") as temporary_path:
        temporary_path.write_text("partial")
        raise ZeroDivisionError
    assert (tmp_path / "out.html").read_text() == "first"


def test_one_edited_file_aborts_directory_write(tmp_path):
    write_directory(tmp_path, {"a/model": "1", "card": "1"})
    (tmp_path / "card").write_text("user text")
    with pytest.raises(UserError, match="card was edited"):
        write_directory(tmp_path, {"a/model": "2", "card": "2"})
    assert (tmp_path / "a" / "model").read_text() == "1"


def test_delete_stale_deletes_only_unedited_output(tmp_path):
    write_directory(tmp_path, {"model": "1", "stale": "1", "edited": "1"})
    for name in ("edited", "notes"):
        (tmp_path / name).write_text("user text")
    write_directory(tmp_path, {"model": "2"}, delete_stale=True)
    assert {path.name for path in tmp_path.iterdir()} == {"model", "edited", "notes", OUTPUT_HASHES_FILENAME}
