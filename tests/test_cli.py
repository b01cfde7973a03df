"""The command line: results on stdout, and one message for a user error."""

import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from loopclip import cli
from loopclip.distill import demo
from loopclip.distill.train.planner import RunConfigResolver
from loopclip.distill.train.trainer import Trainer
from loopclip.ledgers.writer import LedgerWriter

REPOSITORY_ROOT = Path(cli.__file__).parent


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in the workspace `tmp_path`, and returns its stdout or its error."""
    monkeypatch.setenv("LOOPCLIP_HOME", str(tmp_path))

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["loopclip", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return capsys.readouterr().out if exit_info.value.code == 0 else exit_info.value.code

    return run_command


def test_commands_go_from_images_to_report_and_export(run_cli, teacher, scenes, tmp_path):
    run_arguments = ("run", "--teacher", teacher, "--data", scenes, "--student", "2b2i", "--steps", 2, "--name", "r")
    table = run_cli(*run_arguments)
    assert "untrained" in table and (tmp_path / "report.html").exists()
    (final_row,) = json.loads(run_cli("ledger", "sql", "FROM final WHERE dataset = 'scenes-test'", "--format", "json"))
    assert json.loads(run_cli("eval", "r", "--format", "json"))[-1]["zero_shot"] == final_row["zero_shot"]
    assert json.loads(run_cli("bank", "info", "--format", "json"))[0]["splits"]["holdout"] == 6
    assert "No run matches" in run_cli("report", "other")
    (tmp_path / "report.html").write_text("my notes")
    assert run_cli(*run_arguments) == table and "add --force" in run_cli("report")
    run_cli("report", "r", "--force", "--figures", tmp_path / "figures")
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text() and list(tmp_path.glob("figures/*.svg"))
    assert "mean of 2 seeds" in run_cli("adapt", "unlearn", "r", "--seeds", "0,1", "--shots", 1, "--steps", 1)
    assert run_cli("export", "r", "--out", tmp_path / "out").strip() == str(tmp_path / "out")
    assert run_cli("classify", "r", scenes / "test", "--classes", "ring,cross", "--format", "csv").count("\n") == 41


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("distill --arm nope", "Unknown arm"),
        ("distill --steps 1 --epochs 1", "Keep one"),
        ("distill --device cuda:99", "no device"),
        ("distill --where nope", "--where"),
        ("distill --name ../x", "cannot name"),
        ("distill --image-size 30", "multiple"),
        ("distill --devices 0", "--devices"),
        ("distill --init nope", "no run"),
        ("distill --queries nope.txt", "Cannot read"),
        ("distill --student 256b1i --width 8192", "more memory than there is"),
        ("remove nope", "no bank or run"),
        ("remove ..", "no bank or run"),
        ("adapt fewshot teacher --steps 99999999999999999999", "steps"),
        pytest.param(f"sweep --seeds {'9' * 5000}", "too large", id="5000 digits"),
        ("eval nope", "no run"),
        ("export nope --out x", "no run"),
        ("bank add --job 3/3", "--job"),
        ("bank info --bank nope", "no bank"),
        ("bank build --teacher nope --data nope", "no file"),
        ("adapt fewshot teacher --shots 99", "Lower --shots"),
        ("adapt unlearn teacher --forget nope", "no class"),
        ("ledger sql x", "no ledgers"),
    ],
)
def test_user_error_prints_one_message(run_cli, bank_copy, arguments, message):
    error = run_cli(*arguments.split())
    assert error.startswith("Error: ") and message in error


@pytest.mark.parametrize("exhaust_memory", [lambda: bytearray(2**60), lambda: torch.empty(2**58)])
@pytest.mark.parametrize(
    ("target_class", "method_name"), [(Trainer, "compute_gradients"), (RunConfigResolver, "resolve_config")]
)
def test_host_out_of_memory_prints_one_message(
    run_cli, bank_copy, monkeypatch, exhaust_memory, target_class, method_name
):
    monkeypatch.setattr(target_class, method_name, lambda *_: exhaust_memory())
    assert run_cli("distill", "--steps", 1).startswith("Error: This machine ran out of memory.")


def test_version_and_short_help_flags_print(run_cli):
    assert re.fullmatch(r"loopclip \d+\.\d+\S*\n", run_cli("--version"))
    assert run_cli("bank", "build", "-h") == run_cli("bank", "build", "--help")


def test_demo_students_beat_random_baseline(run_cli, monkeypatch):
    sizes = {
        "TEACHER_SCENE_COUNT": 600,
        "TEACHER_STEPS": 60,
        "TRAIN_SCENE_COUNT": 200,
        "TEST_SCENE_COUNT": 100,
        "STUDENT_STEPS": 30,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(demo, name, size)
    table = run_cli("demo")
    rows = json.loads(run_cli("ledger", "sql", "FROM final WHERE dataset = 'scenes-test'", "--format", "json"))
    assert sorted(row["arm"] for row in rows) == ["infonce", "mse"]
    assert all(row["zero_shot"] > 2 * row["floor_zero_shot"] and f"{row['zero_shot']:.4f}" in table for row in rows)
    assert run_cli("demo") == table


def test_csv_output_escapes_formulas(run_cli, bank_copy):
    output = run_cli("bank", "sql", "SELECT '=1+1' AS a, -1 AS b", "--format", "csv")
    assert list(csv.reader(io.StringIO(output))) == [["a", "b"], ["'=1+1", "-1"]]


def test_embed_does_not_import_teacher_libraries(train, scenes, tmp_path):
    script = """import sys, loopclip
run_directory, image_directory, output_path = sys.argv[1:]
loopclip.embed(run_directory, image_directory, out=output_path)
loopclip.remove(run_directory)
sys.exit(" ".join({"open_clip", "timm", "transformers"} & set(sys.modules)) or None)"""
    arguments = (train(steps=1).folder, scenes / "test", tmp_path / "out.parquet")
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_read_only_commands_do_not_import_torch(bank_copy, tmp_path):
    LedgerWriter(tmp_path / "ledgers/a.jsonl", {"run": "a"}).append("start")
    script = """import sys
from loopclip import cli
for command in ("--help", "list", "bank info", "bank verify", "ledger sql FROM/**/ledger"):
    cli.app([*command.split(), *["--home", sys.argv[1]] * (command != "--help")], standalone_mode=False)
sys.exit("torch" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path], cwd=REPOSITORY_ROOT).returncode == 0
