"""Control group limits, and the process-wide settings of a program that imports loopclip."""

import ctypes
import logging
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import loopclip
from loopclip.runtime import cgroups, device
from loopclip.runtime.parallel import count_usable_cores
from tests.distill.test_export_families import save_transformers_teacher

CGROUP_LAYOUTS = {
    "slurm-v2": (
        "0::/slurm/job_7/step_0",
        {
            "slurm/job_7/memory.max": "4096",
            "slurm/job_7/step_0/memory.max": "max",
            "slurm/job_7/cpu.max": "150000 100000",
            "slurm/job_7/step_0/cpu.max": "max 100000",
            "slurm/job_8/memory.max": "1",
        },
    ),
    "container-v2": ("0::/", {"memory.max": "4096", "cpu.max": "150000 100000"}),
    "container-v1": (
        "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n3:cpuset:/docker/a",
        {
            "memory/memory.limit_in_bytes": "4096",
            "cpu,cpuacct/cpu.cfs_quota_us": "150000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "cpu,cpuacct/docker/cpu.cfs_quota_us": "-1",
            "cpu,cpuacct/docker/cpu.cfs_period_us": "100000",
        },
    ),
}


@pytest.mark.parametrize("layout", CGROUP_LAYOUTS)
def test_cgroup_limits_bound_memory_and_cores(layout, monkeypatch, tmp_path):
    monkeypatch.setattr(cgroups, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert (cgroups.read_memory_limit(), count_usable_cores()) == (math.inf, 64)
    membership, files = CGROUP_LAYOUTS[layout]
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert (device.get_host_memory_bytes(), count_usable_cores()) == (4096, 2)


def test_load_student_leaves_allocator_and_logging_unchanged(build, monkeypatch, request, tmp_path):
    bank = build(tmp_path, teacher=save_transformers_teacher(tmp_path / "teacher", "CLIP"), limit=20)
    run = loopclip.distill(bank=bank, student="1b2i", steps=0, batch_size=8, device="cpu", home=tmp_path)

    def get_logging_state():
        levels = [logging.getLogger(name).level for name in ("", "transformers", "huggingface_hub", "open_clip")]
        return levels, logging.root.manager.disable, transformers.logging.is_progress_bar_enabled()

    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    logging.disable(logging.DEBUG)
    request.addfinalizer(transformers.logging.set_verbosity_warning)
    transformers.logging.set_verbosity_info()
    expected = get_logging_state()
    load_library = ctypes.CDLL
    loaded_libraries = []
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, **options: loaded_libraries.append(name) or load_library(name, **options)
    )
    loopclip.load_student(run, home=tmp_path)
    assert get_logging_state() == expected
    assert None not in loaded_libraries  # libc, for mallopt


@pytest.mark.parametrize(("variables", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_onnxruntime_telemetry_is_disabled_unless_configured(variables, expected):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | variables
    program = "import loopclip, os, sys; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[1], env=environment)
    assert output.decode().split() == [expected, "False"]
