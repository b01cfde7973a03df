"""Two processes, with gloo over the loopback interface, give the results of one."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from loopclip.distill.train import recorder
from loopclip.distill.train.trainer import Trainer

REPOSITORY_ROOT = Path(__file__).parents[1]
# With a large epsilon Adam's step is proportional to the gradient, so equal weights mean equal gradients.
RECIPE = {"text": "1b2i", "loss": "infonce=1,clip=1,crd=1,icl=1,am=1", "eps": 10.0, "lr": 0.3, "batch_size": 15}


@pytest.fixture(autouse=True)
def limit_worker_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_build_under_torchrun_matches_single_process(bank, teacher, scenes, contents, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun_command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    arguments = ["bank", "build", "--teacher", teacher, "--data", scenes, "--prompts", scenes.parent / "prompts.txt"]
    arguments += ["--views=2", "--tokens=grid:2", "--name=scenes", "--device=cpu", "--precision=fp32", "--format=json"]
    arguments += ["--home", tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    result = subprocess.run(
        [*torchrun_command, REPOSITORY_ROOT / "cli.py", *arguments],
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stdout.count('"name"') == 1
    assert contents(tmp_path / "banks/scenes") == contents(bank.root)


def test_run_resumed_on_two_processes_matches_single_process(train, weights, monkeypatch):
    initial_weights = weights(train(**RECIPE, steps=0))
    expected = weights(train(**RECIPE))
    train_step = Trainer.train_step

    def interrupt_after_first_step(trainer, batch):
        if trainer.step:
            raise InterruptedError
        train_step(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(recorder, "CHECKPOINT_SECONDS", 0)
        patch.setattr(Trainer, "train_step", interrupt_after_first_step)
        train(**RECIPE, name="two")
    actual = weights(train(**RECIPE, name="two", devices=2))
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)
    assert (expected["visual.kernel"] - initial_weights["visual.kernel"]).abs().max() > 1e-3
