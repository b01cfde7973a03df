"""End-to-end runs: their ledgers, reproducibility, time budgets and errors."""

import json
import shutil
import time
from types import SimpleNamespace

import duckdb
import pytest
import torch

import loopclip
from loopclip import UserError
from loopclip.bank.images import decode_image
from loopclip.distill.init.initialize import initialize_student
from loopclip.distill.runs.checkpoint import load_run_config
from loopclip.distill.train import evaluator, recorder
from loopclip.distill.train.data import BatchDataset
from loopclip.distill.train.job import prepare_job
from loopclip.distill.train.request import DistillRequest
from loopclip.distill.train.trainer import Trainer
from loopclip.evals.embedder import Embedder
from loopclip.ledgers.schema import METRIC_NAMES
from loopclip.ledgers.summary import format_progress_line
from loopclip.ledgers.writer import read_ledger_rows
from loopclip.runtime.workspace import acquire_write_lock


def read_ledger(run):
    return read_ledger_rows(run.folder.parents[1] / "ledgers" / f"{run.name}.jsonl")


def select_metrics(rows):
    return [[row[name] for name in METRIC_NAMES] for row in rows]


def test_results_depend_on_seed_and_not_on_worker_count(train, weights):
    first, second = (train(name=f"w{workers}", workers=workers, text="1b2i") for workers in (0, 3))
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    assert select_metrics(first.scores) == select_metrics(second.scores)
    assert not torch.equal(weights(first)["visual.head"], weights(train(seed=1, text="1b2i"))["visual.head"])


def test_duckdb_reads_ledger_directly(train, tmp_path):
    run = train(arm="am")
    result = duckdb.sql(f"SELECT kind, am_tokens, zero_shot FROM '{tmp_path}/ledgers/*.jsonl' WHERE kind <> 'train'")
    eval_rows = [("eval", None, row["zero_shot"]) for row in run.scores]
    assert result.fetchall() == [("start", "grid:2", None), *eval_rows, ("end", None, None)]


def test_distill_evaluate_and_export_need_only_bank(build, make_teacher, scenes, tmp_path):
    teacher = make_teacher()
    data_directory = shutil.copytree(scenes, tmp_path / "data")
    built = build(tmp_path / "original", teacher=teacher, data=data_directory)
    bank_directory = shutil.move(built.root, tmp_path / "moved [1]")
    shutil.rmtree(data_directory)
    shutil.rmtree(teacher.removeprefix("local-dir:"))
    run = loopclip.distill(bank=bank_directory, student="2b2i", steps=2, name="run", home=tmp_path)
    assert select_metrics(loopclip.evaluate("run", bank=bank_directory, home=tmp_path)) == select_metrics(run.scores)
    assert loopclip.export("run", out=tmp_path / "out", bank=bank_directory, home=tmp_path).exists()


def test_evaluate_accepts_loop_counts_by_layer_and_new_images(train, scenes, tmp_path):
    run = train(student="4b1i", width=32, steps=0)
    one_loop, two_loops = loopclip.evaluate(
        run.name, evals={"new": scenes / "test.csv"}, loops=[1, 2], by_layer=True, bank=run.bank, home=tmp_path
    )
    assert min(one_loop["layer_cka"]) > 0.999
    assert two_loops["agree_cos"] < one_loop["agree_cos"]
    assert one_loop["images"] == 40
    (row,) = loopclip.evaluate(run.name, evals={"seen": scenes / "train.csv"}, bank=run.bank, home=tmp_path)
    assert row["images"] == 6  # the hold-out, since the run trained on the others


def test_load_student_applies_stored_rotation(train, bank):
    run = train(arm="affinity", recipe="mini", student="1b2i", steps=10)
    model, transform, _ = loopclip.load_student(run.folder, bank=bank.root)
    rows = bank.get_split_rows("scenes-test")
    images = torch.stack([transform(decode_image(data)) for data in bank.read_encoded_images(rows)])
    teacher_embeddings = torch.from_numpy(bank.read_features("pooled", rows))
    agreement = (model.encode_image(images, True) * teacher_embeddings).sum(1).mean().item()
    assert agreement == pytest.approx(run.scores[-1]["rotated_agree_cos"], abs=1e-3)
    assert agreement > run.scores[-1]["agree_cos"] + 0.3


def test_student_with_other_embed_dim_is_scored_after_alignment(train):
    scores = train(width=16, text="same", embed_dim=8, tokenizer="clip", image_size=24, patch_size=4).scores[-1]
    assert scores["agree_cos"] is None
    assert scores["zero_shot"] is not None
    assert scores["rotated_agree_cos"] is not None


def test_where_selects_training_rows(train, bank):
    expected_rows = loopclip.bank_sql("FROM samples WHERE split = 'train' AND label LIKE 'red%'", bank=bank.root)
    run = train(where="label LIKE 'red%' AND image_caption_cosine > -2")
    assert read_ledger(run)[0]["train_images"] == len(expected_rows)


def test_micro_batches_give_full_batch_gradients(bank, tmp_path):
    def compute_gradients(micro_batch):
        settings = {"recipe": "paper", "student": "1b2i", "text": "frozen", "arm": "infonce", "batch_size": 12}
        job = prepare_job(
            DistillRequest(bank=bank, micro_batch=micro_batch, precision="fp32", home=tmp_path, **settings)
        )
        trainer = Trainer(job.run_config, job.bank, job.device_context)
        arguments = (job.run_config, job.bank, job.rows, None, job.device_context)
        trainer.student.load_state_dict(initialize_student(*arguments))
        trainer.compute_gradients(BatchDataset(*arguments).get_batch(0))
        return [weight.grad for weight in trainer.student.visual.parameters()]

    torch.testing.assert_close(compute_gradients(5), compute_gradients(12), atol=1e-5, rtol=1e-3)


def test_out_of_memory_error_names_micro_batch_and_run_resumes(train, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(UserError, match="--micro-batch below 16"):
        patch.setattr(Trainer, "compute_gradients", raise_out_of_memory)
        train(name="large")
    assert read_ledger(train(name="large", micro_batch=4))[-1]["status"] == "finished"


@pytest.fixture
def fake_clock(monkeypatch):
    """Replace `time.monotonic` with a clock that advances only in training steps, by 0.5 seconds each."""
    clock = SimpleNamespace(seconds=0.0)
    train_step = Trainer.train_step

    def run_timed_step(trainer, batch):
        clock.seconds += 0.5
        train_step(trainer, batch)

    monkeypatch.setattr(time, "monotonic", lambda: clock.seconds)
    monkeypatch.setattr(Trainer, "train_step", run_timed_step)
    return clock


def test_minutes_choose_reproducible_step_count_that_fills_budget(train, weights, fake_clock):
    run = train(steps=None, minutes=0.4)
    assert 0.95 * 24 <= run.scores[0]["seconds"] <= 24
    torch.testing.assert_close(weights(run), weights(train(steps=run.scores[0]["step"])), rtol=0, atol=0)
    assert train(steps=None, minutes=0.4).scores == run.scores


def test_minutes_too_short_for_one_step_are_rejected(train, fake_clock, tmp_path):
    with pytest.raises(UserError, match=r"--minutes 0\.01 leaves no time to train"):
        train(steps=None, minutes=0.01)
    assert not list(tmp_path.glob("ledgers/*"))


@pytest.mark.parametrize(("overhead_seconds", "expected_batch_size"), [(0, 8), (10, 32)])
def test_minutes_halve_batch_size_only_if_that_gives_more_steps(
    train, fake_clock, monkeypatch, overhead_seconds, expected_batch_size
):
    def skip_step(trainer, batch):
        fake_clock.seconds += overhead_seconds + 0.2 * len(batch.pooled)
        trainer.step += 1

    monkeypatch.setattr(Trainer, "train_step", skip_step)
    run_config = load_run_config(train(steps=None, batch_size=None, minutes=10).folder)
    assert run_config.batch_size == expected_batch_size
    assert 0.95 * 600 <= fake_clock.seconds <= 600


def test_minutes_include_every_stage(train, fine_grid_bank, fake_clock):
    run_config = load_run_config(train(bank=fine_grid_bank, student="auto", speedup=40, steps=None, minutes=0.3).folder)
    assert len(run_config.earlier_stages) == 2
    assert 0.95 * 18 <= fake_clock.seconds <= 18


def test_minutes_cover_both_towers_and_their_steps_repeat_the_run(train, weights, fake_clock):
    run = train(recipe="both", text_speedup=2, steps=None, minutes=0.2)
    assert 0.9 * 12 <= fake_clock.seconds <= 12
    repeated = train(recipe="both", text_speedup=2, steps=load_run_config(run.folder).steps)
    torch.testing.assert_close(weights(run), weights(repeated), rtol=0, atol=0)


def test_minutes_include_evaluation(train, fake_clock, monkeypatch):
    embed_images = Embedder.embed_images

    def embed_timed_images(embedder, bank, rows, progress=None):
        fake_clock.seconds += 0.05 * len(rows)
        return embed_images(embedder, bank, rows, progress)

    monkeypatch.setattr(Embedder, "embed_images", embed_timed_images)
    train(steps=None, minutes=1)
    assert 0.95 * 60 <= fake_clock.seconds <= 60


def test_sweep_with_minutes_gives_all_seeds_one_config_hash(bank, tmp_path, fake_clock):
    (tmp_path / "timed.toml").write_text('student = "1b2i"\nminutes = 0.2\nbatch_size = 8')
    loopclip.sweep(bank=bank, recipe=tmp_path / "timed.toml", home=tmp_path)
    query = "SELECT count(DISTINCT run) AS runs, count(DISTINCT setup) AS setups FROM final"
    assert loopclip.ledger_sql(query, home=tmp_path) == [{"runs": 2, "setups": 1}]


def test_diverged_run_is_marked_and_excluded_from_final(train, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(UserError, match="diverged"):
        train(lr=1e30, name="unstable")
    assert (tmp_path / "runs/unstable/checkpoint.safetensors").exists()
    assert loopclip.ledger_sql("FROM final", home=tmp_path) == []
    end_rows = loopclip.ledger_sql("SELECT status FROM ledger WHERE kind = 'end'", home=tmp_path)
    assert end_rows == [{"status": "diverged"}]


def test_named_run_pins_its_revision_and_settings(train, bank_copy):
    run = train(bank=bank_copy, name="a")
    loopclip.add_to_bank(bank=bank_copy, views=3, device="cpu", precision="fp32")
    assert train(bank=bank_copy, name="a").scores == run.scores
    with pytest.raises(UserError, match="other settings"):
        train(bank=bank_copy, name="a", steps=5)
    with acquire_write_lock(run.folder), pytest.raises(UserError, match="Another process"):
        train(bank=bank_copy, name="a")


def test_load_student_rejects_corrupt_weights(train):
    run = train()
    weights_path = run.folder / "student.safetensors"
    data = weights_path.read_bytes()
    weights_path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(UserError, match="checksum"):
        loopclip.load_student(run.folder, bank=run.bank)


@pytest.fixture(scope="module")
def images_only_bank(build, scenes, tmp_path_factory):
    """A read-only bank with no captions, layers or consensus."""
    return build(tmp_path_factory.mktemp("home"), data=scenes / "test", layers="none")


@pytest.mark.parametrize(
    ("arm", "message"), [("am", "--layers all"), ("consensus", "bank consensus"), ("crd", "caption table")]
)
def test_loss_preset_error_names_input_missing_from_bank(images_only_bank, train, tmp_path, arm, message):
    with pytest.raises(UserError, match=message):
        train(bank=images_only_bank.root, arm=arm)
    assert not (tmp_path / "ledgers").exists()


def test_sweep_aggregates_seeds_and_skips_finished_runs(bank, tmp_path):
    settings = {"arms": ["mse", "infonce"], "students": ["1b2i"], "steps": 2, "home": tmp_path}
    groups = loopclip.sweep(bank=bank.root, **settings)
    group = next(row for row in groups if (row["arm"], row["dataset"], row["score"]) == ("mse", "holdout", "agree_cos"))
    rows = loopclip.ledger_sql("SELECT agree_cos FROM final WHERE arm = 'mse' AND dataset = 'holdout'", home=tmp_path)
    first, second = (row["agree_cos"] for row in rows)
    assert group["mean"] == pytest.approx((first + second) / 2)
    assert group["std"] == pytest.approx(abs(first - second) / 2**0.5)
    row_count = loopclip.ledger_sql("SELECT count(*) FROM ledger", home=tmp_path)
    assert len(loopclip.sweep(bank=bank.root, **settings)) == len(groups)
    assert loopclip.ledger_sql("SELECT count(*) FROM ledger", home=tmp_path) == row_count


@pytest.mark.parametrize(("bar", "expected"), [("0.9@1.5", "met"), ("0.9@0.5", "missed"), ("5@1.5", "missed")])
def test_acceptance_threshold_checks_score_and_size(train, bar, expected):
    teacher_copy = train(student="4b1i", width=32, steps=0, fit_head=False, bar=bar)
    assert teacher_copy.scores[-1]["bar"] == expected


def test_intermediate_evaluations_do_not_change_weights(train, weights, monkeypatch, capsys):
    final_only_run = train(steps=12, name="final-only")
    monkeypatch.setattr(evaluator, "TRAIN_SAMPLES_PER_EVAL_INPUT", 0.5)
    capsys.readouterr()
    periodic_run = train(steps=12, name="periodic")
    stderr = capsys.readouterr().err
    for run, expected_steps in ((final_only_run, [12]), (periodic_run, [4, 8, 12])):
        assert [row["step"] for row in read_ledger(run) if row.get("dataset") == "holdout"] == expected_steps
    for row in read_ledger(periodic_run):
        if row["kind"] == "eval" and row["step"] < 12:
            assert format_progress_line(row) in stderr
    torch.testing.assert_close(weights(final_only_run), weights(periodic_run), rtol=0, atol=0)


def test_queries_are_normalized_and_do_not_change_run_name(train, tmp_path):
    clean_path = tmp_path / "clean.txt"
    windows_path = tmp_path / "windows.txt"
    clean_path.write_text("a red ring\na blue cross\n")
    windows_path.write_bytes("\ufeffa red ring \r\n\r\na blue cross\r\na red ring".encode())
    run = train(queries=clean_path)
    assert train().name == run.name
    with_queries, without = (loopclip.evaluate(run, bank=run.bank, queries=path) for path in (windows_path, None))
    assert with_queries[-1]["text_overlap"] == run.scores[-1]["text_overlap"] != without[-1]["text_overlap"]
    windows_path.write_text("\n")
    with pytest.raises(UserError, match="no query"):
        train(queries=windows_path)


def test_custom_recipe_extends_built_in_recipe(train, tmp_path):
    recipe_path = tmp_path / "custom.toml"
    recipe_path.write_text('extends = "mini"\nloss = { mse = 2 }\nlr = 0.5\nwidth = 16\n')
    config = json.loads((train(recipe=recipe_path, lr=0.01).folder / "config.json").read_text())
    assert (config["loss"], config["settings"]["lr"], config["settings"]["schedule"]) == ({"mse": 2}, 0.01, "cosine")
    recipe_path.write_text("learning_rate = 1")
    with pytest.raises(UserError, match="learning_rate: not a known setting"):
        train(recipe=recipe_path)


def test_tensorboard_logs_training_losses(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(tensorboard=True)
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("train/loss")
    expected = [row["loss"] for row in read_ledger(run) if row["kind"] == "train"]
    assert [event.value for event in events] == pytest.approx(expected)
