"""Tests that need a real CUDA device. `make gpu` runs them."""

import numpy as np
import pytest
import torch

from loopclip.distill.train import recorder
from loopclip.distill.train.cuda_graph import EAGER_CALL_COUNT
from loopclip.distill.train.trainer import Trainer
from loopclip.runtime.device import DeviceContext
from tests.captured_settings import CAPTURED_SETTINGS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

GRAPH_SETTINGS = CAPTURED_SETTINGS | {
    "fp32": {"student": "auto", "precision": "fp32"},
    "compiled": {"recipe": "paper", "width": 32, "text": "1b2i", "compile": True},
}


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_cuda_features_match_cpu(build, bank, tmp_path, precision):
    rows = np.arange(120)
    cuda_bank = build(tmp_path, device="cuda", precision=precision, views=2)
    actual = cuda_bank.read_features("pooled", rows, 1).astype("f4")
    assert (actual * bank.read_features("pooled", rows, 1)).sum(1).min() > 0.999


@pytest.mark.parametrize(("precision", "compile"), [("auto", False), ("auto", True), ("fp16", False)])
def test_cuda_runs_are_bitwise_reproducible(train, weights, precision, compile):
    settings = {"device": "cuda", "precision": precision, "compile": compile, "text": "1b2i", "micro_batch": 6}
    first, second = (train(name=f"w{workers}", workers=workers, **settings) for workers in (0, 3))
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def test_cuda_weight_updates_match_cpu(assert_trains_as_cpu):
    assert_trains_as_cpu("cuda", steps=6)


@pytest.mark.parametrize("name", GRAPH_SETTINGS)
def test_cuda_graph_matches_eager_and_resumed_runs(train, weights, partly_captioned_bank, monkeypatch, capsys, name):
    step_count = 12
    interrupt_step = 6
    precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    settings = {"bank": partly_captioned_bank, "device": "cuda", "precision": precision, "batch_size": 32}
    settings |= {"stages": False, "eval_every": 8} | GRAPH_SETTINGS[name]
    train_step = Trainer.train_step
    replayed_steps = []

    def record_step(trainer, batch):
        step = trainer.step
        train_step(trainer, batch)
        if trainer.graph_runner.graph is not None:
            replayed_steps.append(step)

    def run_eager_step(trainer, batch):
        trainer.graph_runner = None
        train_step(trainer, batch)

    def run_step_or_interrupt(trainer, batch):
        if trainer.step == interrupt_step:
            raise InterruptedError
        record_step(trainer, batch)

    def train_with(step_function, run_name):
        replayed_steps.clear()
        monkeypatch.setattr(Trainer, "train_step", step_function)
        return train(name=run_name, steps=step_count, **settings)

    graph_run = train_with(record_step, "graph")
    assert [line for line in capsys.readouterr().err.splitlines() if "without a CUDA graph" in line] == []
    assert replayed_steps == list(range(EAGER_CALL_COUNT, step_count))
    eager_run = train_with(run_eager_step, "eager")
    torch.testing.assert_close(weights(graph_run), weights(eager_run), rtol=0, atol=0)

    monkeypatch.setattr(recorder, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(InterruptedError):
        train_with(run_step_or_interrupt, "resumed")
    monkeypatch.setattr(DeviceContext, "get_free_memory_bytes", lambda _: 0)  # so the rest is streamed
    resumed_run = train_with(record_step, "resumed")
    # The run continued from a checkpoint of replayed steps, and captured the graph again.
    assert replayed_steps == list(range(interrupt_step + EAGER_CALL_COUNT, step_count))
    torch.testing.assert_close(weights(graph_run), weights(resumed_run), rtol=0, atol=0)


def test_cuda_graph_is_captured_again_after_patch_dropout(train, fine_grid_bank, monkeypatch):
    settings = {"bank": fine_grid_bank, "device": "cuda", "inherit": False, "width": 32, "image_size": 32}
    settings |= {"steps": 8, "light_steps": 4, "light_patches": 0.5, "deterministic": False}
    train_step = Trainer.train_step
    has_graph = []

    def record_step(trainer, batch):
        train_step(trainer, batch)
        has_graph.append(trainer.graph_runner.graph is not None)

    monkeypatch.setattr(Trainer, "train_step", record_step)
    train(**settings)
    assert has_graph == [False, False, True, True] * 2
