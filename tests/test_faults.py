"""Fault injection: both stages, interrupted at random file operations by a signal or a full disk, resume exactly.

Each stage gets one fault of each type. Set LOOPCLIP_TEST_FAULT_COUNT for more.
"""

import importlib
import multiprocessing
import os
import random
import signal

import pytest

from loopclip.ledgers.writer import read_ledger_rows

FAULTS = (signal.SIGKILL, signal.SIGINT, "full disk", signal.SIGTERM, signal.SIGKILL)
FAULT_COUNT = int(os.environ.get("LOOPCLIP_TEST_FAULT_COUNT", len(FAULTS)))  # in each stage
MAX_FAULTS_PER_WORKSPACE = 5
TIMEOUT_SECONDS = 120
TRACEBACK_EXIT_CODE = 99
# The fork server imports these once, so that no child pays for them.
PRELOADED_MODULES = [
    *("loopclip.cli", "loopclip.bank.write.build", "loopclip.distill.pipeline.commands"),
    *("open_clip", "torch._dynamo", "unittest.mock", "zarr"),
]
CHILD_PROGRAM = """
import os, resource, signal, sys
from unittest import mock
import torch
from loopclip import cli
from loopclip.bank.write import tasks
from loopclip.distill.train import recorder

torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits SIG_IGN
# Several parts, and a checkpoint at every step. Unlike an assignment, a patch raises if its target does not exist.
mock.patch.object(tasks, "SMALL_PART_SIZE", 32).start()
mock.patch.object(recorder, "CHECKPOINT_SECONDS", 0).start()

def count_file_event(event, event_arguments):
    is_file_event = event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir")
    if is_file_event and str(event_arguments[0]).startswith(workspace_directory):
        event_count.value += 1
        if event_count.value == fault_event_number and fault == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))
        elif event_count.value == fault_event_number:
            os.kill(os.getpid(), fault)

sys.addaudithook(count_file_event)
sys.argv = ["loopclip", *arguments, "--device", "cpu", "--precision", "fp32", "--home", workspace_directory]
sys.stdout = sys.stderr = open(os.devnull, "w")
try:
    cli.main()
except Exception:
    os._exit(traceback_exit_code)
"""


@pytest.fixture(scope="module")
def fork_context():
    for module_name in PRELOADED_MODULES:
        importlib.import_module(module_name)  # the fork server ignores a missing module
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    return context


def run_command(fork_context, workspace_directory, arguments, fault=None, fault_event_number=0):
    """Run the CLI in a child that gets `fault` at its file operation number `fault_event_number`, counted from 1.

    Returns its exit code and its number of file operations.
    """
    event_count = fork_context.Value("i", 0, lock=False)
    child_globals = {
        "workspace_directory": str(workspace_directory),
        "arguments": list(map(str, arguments)),
        "fault": fault,
        "fault_event_number": fault_event_number,
        "event_count": event_count,
        "traceback_exit_code": TRACEBACK_EXIT_CODE,
    }
    child = fork_context.Process(target=exec, args=(CHILD_PROGRAM, child_globals))
    child.start()
    child.join(TIMEOUT_SECONDS)
    exit_code = child.exitcode
    child.kill()
    return exit_code, event_count.value


def generate_workspaces(fork_context, arguments, parent_directory):
    """Yield an uninterrupted workspace, then workspaces in which the command finished after being interrupted."""
    exit_code, event_count = run_command(fork_context, parent_directory / "uninterrupted", arguments)
    assert exit_code == 0
    yield parent_directory / "uninterrupted"
    rng = random.Random(0)
    fault_count = 0
    for workspace_index in range(2 * FAULT_COUNT):
        workspace_directory = parent_directory / f"interrupted-{workspace_index}"
        for _ in range(min(MAX_FAULTS_PER_WORKSPACE, FAULT_COUNT - fault_count)):
            fault = FAULTS[fault_count % len(FAULTS)]
            event_number = rng.randint(1, event_count // rng.choice((1, 2, 3)))
            exit_code, _ = run_command(fork_context, workspace_directory, arguments, fault, event_number)
            assert exit_code not in (TRACEBACK_EXIT_CODE, None), f"{fault} at file operation {event_number}"
            if exit_code == 0:  # it finished before the fault
                break
            fault_count += 1
        assert run_command(fork_context, workspace_directory, arguments)[0] == 0
        yield workspace_directory
        if fault_count == FAULT_COUNT:
            return
    pytest.fail(f"Only {fault_count} of {FAULT_COUNT} faults interrupted the command.")


def test_interrupted_build_gives_identical_bank(fork_context, teacher, scenes, contents, tmp_path):
    arguments = ["bank", "build", "--teacher", teacher, "--data", scenes, "--limit", 70, "--name", "b"]
    arguments += ["--prompts", scenes.parent / "prompts.txt"]
    workspace_directories = generate_workspaces(fork_context, arguments, tmp_path)
    expected, *resumed_banks = (contents(directory / "banks/b") for directory in workspace_directories)
    assert sum(path.parts[0] == "records" for path in expected) >= 5  # parts of 32, for 70 and 40 images
    for actual in resumed_banks:
        assert actual == expected


def test_interrupted_run_gives_identical_files_and_ledger_rows(fork_context, bank, contents, tmp_path):
    def read_run(workspace_directory):
        ledger_path = workspace_directory / "ledgers/r.jsonl"
        rows = read_ledger_rows(ledger_path)
        assert len(rows) == ledger_path.read_text().count("\n")
        cleared_timings = dict.fromkeys(
            ("seconds", "time", "vision_ms", "teacher_vision_ms", "text_ms", "teacher_text_ms")
        )
        return contents(workspace_directory / "runs/r"), [row | cleared_timings for row in rows]

    arguments = ["distill", "--bank", bank.root, "--student", "2b2i", "--steps", 10, "--batch-size", 8]
    arguments += ["--eval-every", 6, "--name", "r"]
    expected, *resumed_runs = map(read_run, generate_workspaces(fork_context, arguments, tmp_path))
    for actual in resumed_runs:
        assert actual == expected
