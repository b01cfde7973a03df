"""The `list` and `remove` commands."""

import os

import pytest

import loopclip
from loopclip import UserError
from loopclip.bank.store.reader import open_bank
from loopclip.distill.runs import provenance
from loopclip.distill.runs.saved_run import SavedRun


def test_list_reports_status_and_counts_hard_links_once(train, bank_copy, tmp_path):
    run = train(bank=bank_copy, name="finished")
    (adaptation_row,) = loopclip.adapt_fewshot(run, shots=1, steps=1, name="adapted", home=tmp_path)
    with pytest.raises(UserError):
        train(bank=bank_copy, name="diverged", lr=1e30)
    (train(bank=bank_copy, name="corrupt", steps=0).folder / "config.json").write_text("{")
    rows = {row["name"]: row for row in loopclip.list_workspace(home=tmp_path)}
    assert {name: (row["kind"], row["status"], row["score"]) for name, row in rows.items()} == {
        "scenes": ("bank", "finished", None),
        "finished": ("run", "finished", run.scores[-1][run.scores[-1]["headline"]]),
        "corrupt": ("run", "unreadable", None),
        "adapted": ("adaptation", "finished", adaptation_row["score_after"]),
        "diverged": ("run", "diverged", None),
    }
    size_by_inode = {path.stat().st_ino: path.stat().st_size for path in tmp_path.glob("*/*/**/*") if path.is_file()}
    assert sum(row["bytes"] for row in rows.values()) == sum(size_by_inode.values())


def test_remove_lists_dependents_and_keeps_ledgers(train, bank_copy, tmp_path, contents):
    run = train(bank=bank_copy, name="base", steps=0)
    train(bank=bank_copy, init=run, name="child", steps=0)
    loopclip.adapt_fewshot(run, shots=1, steps=1, name="tuned", home=tmp_path)
    loopclip.adapt_fewshot("tuned", shots=1, steps=1, name="twice", home=tmp_path)
    loopclip.adapt_fewshot("teacher", shots=1, steps=1, name="direct", home=tmp_path)
    expected_ledgers = contents(tmp_path / "ledgers")
    for name, dependents in (("base", ["child", "tuned", "twice"]), ("scenes", ["base", "child", "direct"])):
        with pytest.raises(UserError, match="--force") as error_info:
            loopclip.remove(name, home=tmp_path)
        assert [line.split(":")[0].strip() for line in str(error_info.value).splitlines()[1:-1]] == dependents
    for name in ("twice", "tuned", "base"):
        assert loopclip.remove(name, home=tmp_path)["bytes_freed"] > 0
    assert [row["name"] for row in loopclip.list_workspace(home=tmp_path)] == ["scenes", "child", "direct"]
    assert contents(tmp_path / "ledgers") == expected_ledgers


def test_name_of_removed_run_stays_reserved(train, bank_copy, tmp_path):
    def train_student(name=None):
        return train(steps=0, name=name)

    def adapt_teacher(name=None):
        return loopclip.adapt_fewshot("teacher", shots=1, steps=1, name=name, home=tmp_path)

    run = train_student()
    adaptation = adapt_teacher()
    adaptation_name = adaptation.folders[0].name
    for entry in (run, adaptation):
        loopclip.remove(entry)
    assert train_student().name == train_student().name == f"{run.name}+2"
    assert adapt_teacher().folders[0].name == f"{adaptation_name}+2"
    for command, name in ((train_student, run.name), (adapt_teacher, adaptation_name)):
        with pytest.raises(UserError, match="stays with the ledger"):
            command(name=name)


def test_remove_deletes_only_unambiguous_workspace_entries(train, bank_copy, tmp_path):
    train(name="scenes", steps=0)
    with pytest.raises(UserError, match="--kind"):
        loopclip.remove("scenes", home=tmp_path)
    (tmp_path / "runs/notes").mkdir()
    for invalid_name in ("notes", tmp_path / "runs/notes", tmp_path / "runs", bank_copy / "teacher"):
        with pytest.raises(UserError, match="no bank or run"):
            loopclip.remove(invalid_name, force=True, home=tmp_path)
    (tmp_path / "banks/link").symlink_to(bank_copy)
    loopclip.remove("scenes", kind="run", home=tmp_path)
    loopclip.remove("link", home=tmp_path)
    assert loopclip.verify_bank(bank=bank_copy) == []


def is_removal_refused_in_child(name, home):
    """Try to remove `name` in a forked process, which inherits no record locks, like a separate command."""
    pid = os.fork()
    if pid == 0:
        try:
            loopclip.remove(name, force=True, home=home)
        except UserError as error:
            os._exit(int("Another process is using" in str(error)))
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1


def test_remove_rejects_entry_that_another_process_reads(train, bank_copy, tmp_path):
    train(name="student", steps=0)
    readers = {"student": SavedRun.find("student", None, tmp_path), "scenes": open_bank("scenes", tmp_path)}
    for name in readers:
        assert is_removal_refused_in_child(name, tmp_path)
        assert loopclip.remove(name, force=True, home=tmp_path)["bytes_freed"] > 0


def test_remove_deletes_unused_shared_teacher_but_not_user_files(train, bank_copy, tmp_path, monkeypatch, contents):
    teachers_directory = tmp_path / "teachers"
    for name in ("my-clip/open_clip_config.json", "epoch_32.pt", "0123456789abcdef/notes.txt"):
        (teachers_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (teachers_directory / name).write_text(name)
    user_files = contents(teachers_directory)
    monkeypatch.setattr(provenance, "_try_link_files", lambda *_: False)
    first_run, second_run = (train(bank=bank_copy, name=name, steps=0) for name in "ab")
    loopclip.remove(first_run)
    assert user_files.items() < contents(teachers_directory).items()
    loopclip.remove(second_run)
    assert contents(teachers_directory) == user_files
