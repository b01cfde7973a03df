"""Progressive compression: runs that train larger students before their own."""

import pytest
import torch

import loopclip
from loopclip.distill.runs.checkpoint import load_run_config
from loopclip.distill.train import planner, recorder
from loopclip.distill.train import train as train_module
from loopclip.distill.train.job import prepare_job
from loopclip.distill.train.request import DistillRequest
from loopclip.distill.train.trainer import Trainer


@pytest.fixture
def train_staged(train, fine_grid_bank):
    def train_staged(**changes):
        return train(**{"bank": fine_grid_bank, "student": "auto", "speedup": 40, "steps": 10} | changes)

    return train_staged


def test_stage_is_initialized_from_trained_previous_stage(train_staged, monkeypatch):
    trained_kernels = {}
    source_kernels = []
    train_step = Trainer.train_step
    initialize_student = train_module.initialize_student

    def record_step(trainer, batch):
        train_step(trainer, batch)
        trained_kernels[trainer.step] = trainer.student.visual.kernel.detach().clone()

    def record_source(*arguments):
        source_kernels.extend(previous.visual.kernel.clone() for previous in arguments[6:])
        return initialize_student(*arguments)

    monkeypatch.setattr(Trainer, "train_step", record_step)
    monkeypatch.setattr(train_module, "initialize_student", record_source)
    stages = load_run_config(train_staged().folder).split_stages()
    widths = [stage.shape.vision.width for stage in stages]
    assert len(stages) == 3
    assert widths[0] == 32
    assert widths == sorted(set(widths), reverse=True)
    assert [len(trained_kernels[step]) for step in range(1, 11)] == [
        stage.shape.vision.width for stage in stages for _ in range(stage.steps)
    ]
    torch.testing.assert_close(source_kernels, [trained_kernels[stage.first_step] for stage in stages[1:]])


def test_stage_has_its_own_learning_rate_schedule(train_staged, tmp_path):
    stages = load_run_config(train_staged(lr=0.001, warmup_steps=0).folder).split_stages()
    rows = loopclip.ledger_sql("SELECT lr FROM ledger WHERE kind = 'train' ORDER BY step", home=tmp_path)
    expected = [0.001 * (1 - step / stage.steps) for stage in stages for step in range(stage.steps)]
    assert [row["lr"] for row in rows] == pytest.approx(expected)


def test_progress_counts_the_steps_of_each_stage(train_staged, capsys):
    stages = load_run_config(train_staged().folder).split_stages()
    messages = capsys.readouterr().err
    assert len(stages) > 1
    for stage_number, stage in enumerate(stages, 1):
        assert f"training stage {stage_number} of {len(stages)}: {stage.steps}/{stage.steps} steps" in messages


def test_resume_at_every_step_gives_identical_weights(train_staged, weights, monkeypatch, tmp_path):
    expected = weights(train_staged(name="uninterrupted", steps=5))
    train_step = Trainer.train_step
    interrupted_steps = []

    def interrupt_once(trainer, batch):
        if trainer.step not in interrupted_steps:
            interrupted_steps.append(trainer.step)
            raise InterruptedError
        train_step(trainer, batch)

    monkeypatch.setattr(recorder, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Trainer, "train_step", interrupt_once)
    for step in range(5):
        with pytest.raises(InterruptedError):
            train_staged(name="interrupted", steps=5)
        if step == 0:
            with pytest.raises(loopclip.UserError, match="has not reached its last stage"):
                loopclip.load_student("interrupted", home=tmp_path)
    torch.testing.assert_close(weights(train_staged(name="interrupted", steps=5)), expected, rtol=0, atol=0)


def test_no_stages_trains_same_architecture_directly(train_staged, fine_grid_bank, tmp_path):
    direct = load_run_config(train_staged(stages=False, steps=5).folder)
    request = DistillRequest(bank=fine_grid_bank, speedup=40, steps=5, stages=True, device="cpu", home=tmp_path)
    staged = prepare_job(request).run_config
    assert staged.shape == direct.shape
    assert (len(staged.earlier_stages), len(direct.earlier_stages)) == (2, 0)


@pytest.mark.parametrize(
    ("requested", "expected"), [("auto", ["adamw", "whitened", "whitened"]), ("muon", ["muon"] * 3)]
)
def test_cpu_trains_only_full_width_stages_with_adamw(train_staged, monkeypatch, requested, expected):
    monkeypatch.setattr(planner, "MIN_CPU_ADAMW_WIDTH", 32)
    stages = load_run_config(train_staged(optimiser=requested, steps=5).folder).split_stages()
    assert [stage.settings.optimiser for stage in stages] == expected
