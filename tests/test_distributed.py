"""The launcher and the process group. Each worker imports this module, so it imports only the runtime."""

import os
import tempfile
import time

import pytest
import torch

from loopclip import UserError
from loopclip.runtime import device, distributed


@distributed.launch_distributed
def select_precision_on_mixed_devices(**launch_options):
    """Return the world size and the precision when only rank 0 has bf16."""
    device.has_native_bf16 = lambda device_type: os.environ["RANK"] == "0"
    device_context = device.create_device_context("cpu", distributed=True)
    return device_context.distributed.world_size, device_context.precision


def test_workers_rendezvous_in_any_temporary_directory_and_agree_on_precision(monkeypatch, tmp_path):
    temporary_directory = tmp_path / "my tmp é #1?"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    assert select_precision_on_mixed_devices(device="cpu", devices=2) == (2, "fp32")


@pytest.mark.parametrize(("has_nccl", "expected_count"), [(True, 4), (False, 1)])
def test_launcher_defaults_to_one_gpu_without_nccl(monkeypatch, has_nccl, expected_count):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(distributed, "_spawn_workers", lambda pickled_call, world_size: world_size)
    monkeypatch.setattr(distributed.pickle, "dumps", repr)
    assert distributed.launch_distributed(lambda: 1)() == expected_count


@pytest.mark.parametrize(
    ("all_reduce", "message"),
    [
        (lambda tensor: tensor.mul_(2), None),
        (lambda tensor: tensor.zero_(), "gave 0 instead of 2"),
        (lambda tensor: time.sleep(2), "did not finish"),
    ],
)
def test_nccl_probe_reports_timeout_or_wrong_sum(all_reduce, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(distributed.dist, "all_reduce", all_reduce)
    if message == "did not finish":
        monkeypatch.setattr(distributed, "NCCL_PROBE_TIMEOUT_SECONDS", 0.1)
    if message is None:
        distributed._probe_nccl(distributed.DistributedContext(0, 2), torch.device("cpu"))
        return
    with pytest.raises(UserError, match=f"{message}.*NCCL_P2P_DISABLE=1.*--devices 1"):
        distributed._probe_nccl(distributed.DistributedContext(0, 2), torch.device("cpu"))
