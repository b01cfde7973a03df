"""Runs with --min-retention or --max-latency-ms, and the --inherit-from and --eval-subset that their stages use."""

import json
import random
import shutil

import pytest
import torch
from typer.testing import CliRunner

import loopclip
from loopclip import UserError
from loopclip.cli import app
from loopclip.distill.pipeline import stage_planning, target
from loopclip.distill.pipeline.frontier import Frontier, FrontierStage
from loopclip.distill.pipeline.retention import Retention, compute_retention
from loopclip.distill.runs.checkpoint import load_run_config
from loopclip.distill.train.eval_subsets import select_eval_images, select_eval_queries
from loopclip.distill.train.trainer import Trainer
from loopclip.evals.harness import EvalSet
from loopclip.ledgers.schema import COLUMNS


@pytest.fixture
def train_to_target(train, fine_grid_bank, monkeypatch):
    """A function that trains at most three stages, whose latencies are 30, 20 and 10 ms."""
    latencies = iter([30.0, 20.0, 10.0] * 2)
    monkeypatch.setattr(stage_planning, "IMAGE_SPEEDUPS", (2, 4, 16))
    monkeypatch.setattr(stage_planning, "measure_latency_ms", lambda config: next(latencies))
    return lambda **changes: train(**{"bank": fine_grid_bank, "student": "auto", "steps": 2} | changes)


def make_retention(value):
    return Retention(value=value, error=0.01, dataset="holdout", metric="t2i_r1", sample_count=100)


def walk_frontier(selections, reports, latencies, min_retention=None, max_latency_ms=None):
    stages = [
        FrontierStage(run=str(index), options={}, gmacs=10 - index, latency_ms=latency)
        for index, latency in enumerate(latencies)
    ]
    identity = {"request": "", "options": {}, "bank": "", "bank_revision": 1, "bank_identity": ""}
    frontier = Frontier(**identity, min_retention=min_retention, max_latency_ms=max_latency_ms, stages=stages)
    while stage := frontier.find_next_stage():
        index = int(stage.run)
        frontier = frontier.with_scores(stage, make_retention(selections[index]), make_retention(reports[index]))
    return frontier


def test_selection_matches_exhaustive_search_and_ignores_reported_scores():
    generator = random.Random(0)
    for _ in range(200):
        selections = sorted((generator.random() for _ in range(5)), reverse=True)
        latencies = sorted((generator.uniform(1, 100) for _ in range(5)), reverse=True)
        reports = [generator.random() for _ in range(5)]
        min_retention = generator.uniform(0.01, 1)
        max_latency_ms = generator.uniform(1, 100)

        frontier = walk_frontier(selections, reports, latencies, min_retention=min_retention)
        passing = [index for index in range(5) if selections[index] >= min_retention]
        assert int(frontier.select_stage().run) == max(passing, default=0)
        assert len(frontier.scored_stages) == min(len(passing) + 1, 5)
        assert frontier.format_verdict("run").startswith("The fastest" if passing else "No student meets")

        frontier = walk_frontier(selections, reports, latencies, max_latency_ms=max_latency_ms)
        fast_enough = [index for index in range(5) if latencies[index] <= max_latency_ms]
        assert int(frontier.select_stage().run) == min(fast_enough, default=4)

        frontier = walk_frontier(selections, reports, latencies, min_retention, max_latency_ms)
        assert frontier.meets_target(frontier.select_stage()) == bool(set(passing) & set(fast_enough))


def make_eval_row(dataset, image_count, **scores):
    """Build a row in which the teacher scores 0.8 and the constant baseline 0. The first score is the primary one."""
    row = dict.fromkeys(COLUMNS) | {"dataset": dataset, "images": image_count, "headline": next(iter(scores))}
    for name, score in scores.items():
        row |= {name: score, f"teacher_{name}": 0.8, f"constant_{name}": 0.0, f"se_{name}": 0.04}
    return row


def test_retention_is_lowest_over_sets_and_always_covers_retrieval():
    easy_classes = make_eval_row("holdout", 100, zero_shot=0.8, index_overlap=0.2)
    few_captions = make_eval_row("few", 100, i2t_r1=0.8, t2i_r1=0.76)
    captions = make_eval_row("captions", 500, i2t_r1=0.72, t2i_r1=0.6)
    unlike = make_eval_row("unlike", 500, zero_shot=0.4, index_overlap=0.1)
    tiny = make_eval_row("tiny", 5, zero_shot=0.0)
    arbitrary_captions = make_eval_row("arbitrary", 500, zero_shot=0.8, t2i_r1=0.0) | {"teacher_t2i_r1": 0.01}
    cases = [
        ([easy_classes, arbitrary_captions], ("holdout", "index_overlap", 0.25)),
        ([easy_classes, few_captions], ("holdout", "index_overlap", 0.25)),
        ([easy_classes, captions, tiny], ("captions", "t2i_r1", 0.75)),
        ([easy_classes, captions, unlike], ("unlike", "zero_shot", 0.5)),
    ]
    for rows, expected in cases:
        retention = compute_retention(rows, is_text_only=False)
        assert (retention.dataset, retention.metric, retention.value, retention.error) == pytest.approx(
            (*expected, 0.05)
        )


def test_eval_subsets_partition_images_and_queries(bank):
    eval_set = EvalSet(bank, "scenes-test")
    (selection,), (report,) = (select_eval_images([eval_set], subset) for subset in ("selection", "report"))
    assert sorted([*selection.rows, *report.rows]) == sorted(eval_set.rows)
    queries = [f"query {index}" for index in range(20)]
    halves = [select_eval_queries(queries, subset) for subset in ("selection", "report")]
    assert all(halves) and sorted(halves[0] + halves[1]) == sorted(queries)


def test_target_run_holds_selected_stage_and_reports_on_other_data(train_to_target, fine_grid_bank, weights, tmp_path):
    run = train_to_target(max_latency_ms=25, name="shop")
    assert [(row["run"], row["selected"]) for row in run.frontier] == [("shop-2x", False), ("shop-4x", True)]
    stage = loopclip.distill(name="shop-4x", bank=fine_grid_bank, device="cpu", home=tmp_path)
    torch.testing.assert_close(weights(run), weights(stage), rtol=0, atol=0)
    assert load_run_config(stage.folder).settings.inherit_from == "shop-2x"
    assert run.frontier[1]["retention"] == compute_retention(stage.scores, is_text_only=False).value
    assert run.frontier[1]["retention"] != run.frontier[1]["selection_retention"]

    report_count = sum(fine_grid_bank.read_content_hashes(fine_grid_bank.get_split_rows("scenes-test")) % 2)
    for rows in (run.scores, loopclip.evaluate("shop", bank=fine_grid_bank, device="cpu", home=tmp_path)):
        assert [(row["run"], row["images"]) for row in rows if row["dataset"] == "scenes-test"] == [
            ("shop", report_count)
        ]

    for row in run.frontier:
        loopclip.remove(row["run"], home=tmp_path)
    loopclip.load_student("shop", home=tmp_path)
    output = CliRunner().invoke(app, ["distill", "--name", "shop", "--home", str(tmp_path), "--format", "json"])
    assert json.loads(output.stdout) == run.frontier
    for changes in ({"max_latency_ms": 15}, {}):
        with pytest.raises(UserError, match="belongs to a run with other settings"):
            train_to_target(name="shop", **changes)


def test_resumed_run_keeps_its_latencies_and_bank_revision(
    train_to_target, fine_grid_bank, weights, scenes, monkeypatch, tmp_path
):
    bank_directory = shutil.copytree(fine_grid_bank.root, tmp_path / "banks" / "fine")
    expected = train_to_target(max_latency_ms=25, name="uninterrupted")

    def interrupt(job):
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(target, "_score_selection_subset", interrupt)
        train_to_target(max_latency_ms=25, bank=bank_directory)
    monkeypatch.setattr(stage_planning, "measure_latency_ms", lambda config: 1.0)
    loopclip.add_to_bank(bank=bank_directory, views=2, device="cpu", precision="fp32")
    actual = train_to_target(max_latency_ms=25, bank=bank_directory)
    assert [row["latency_ms"] for row in actual.frontier] == [30, 20]
    torch.testing.assert_close(weights(actual), weights(expected), rtol=0, atol=0)


def test_unfinished_target_is_listed_and_removable(train_to_target, monkeypatch, tmp_path):
    def interrupt(job):
        raise InterruptedError

    monkeypatch.setattr(target, "execute_job", interrupt)
    with pytest.raises(InterruptedError):
        train_to_target(max_latency_ms=25, name="shop")
    statuses = {row["name"]: row["status"] for row in loopclip.list_workspace(home=tmp_path)}
    assert statuses["shop"] == "stopped"
    loopclip.remove("shop", home=tmp_path)
    assert not (tmp_path / "runs/shop").exists()


def test_another_target_reuses_stages(train_to_target, monkeypatch):
    first = train_to_target(max_latency_ms=35)
    monkeypatch.delattr(Trainer, "train_step")
    second = train_to_target(min_retention=1)
    assert second.name != first.name
    assert [row["run"] for row in second.frontier] == [row["run"] for row in first.frontier]
    assert second.verdict.startswith("No student meets --min-retention 1. The nearest is")


@pytest.mark.parametrize("changes", [{"speedup": 8}, {"width": 16}, {"eval_subset": "selection"}])
def test_target_rejects_keys_that_it_chooses(train_to_target, changes, tmp_path):
    with pytest.raises(UserError, match="cannot apply"):
        train_to_target(min_retention=0.9, **changes)
    assert not list(tmp_path.glob("runs/*/*"))


def test_inherit_from_copies_trained_looped_tower(train, fine_grid_bank, weights):
    settings = {"bank": fine_grid_bank, "student": "auto", "width": 32, "fit_head": False}
    parent = train(**settings, image_size=24)
    child = train(**settings, image_size=16, steps=0, inherit_from=parent)
    expected = weights(parent)
    actual = weights(child)
    assert len(actual.pop("visual.positions")) < len(expected.pop("visual.positions"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    with pytest.raises(UserError, match="cannot be pruned from --inherit-from"):
        train(**settings | {"width": 48}, inherit_from=parent)


def test_text_stages_are_timed_in_onnxruntime_and_pruned_in_turn(train, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(stage_planning, "TEXT_SPEEDUPS", (2, 4))
    run = train(recipe="text", student=None, steps=1, max_latency_ms=1e-6, name="query")
    assert [row["run"] for row in run.frontier] == ["query-2x", "query-4x"]
    assert run.verdict.startswith("No student meets --max-latency-ms")
    assert load_run_config(run.folder.with_name("query-4x")).settings.inherit_from == "query-2x"
