"""Sweeps over recipe keys."""

import json

import pytest
from typer.testing import CliRunner

import loopclip
from loopclip.distill.cli import app, partition_sweep_options
from loopclip.ledgers.summary import build_sweep_table


def test_sweep_trains_and_prints_each_combination_once(bank, tmp_path):
    command = ["sweep", "--bank", str(bank.root), "--home", str(tmp_path), "--student", "1b2i", "--steps", "2"]
    command += ["--seeds", "0", "--lr", "1e-4", "--lr", "3e-4", "--vary", "weight-decay=0,0.5,0.50"]
    header, _, *rows = CliRunner().invoke(app, command, catch_exceptions=False).stdout.splitlines()
    assert header.split()[:4] == ["arm", "student", "lr", "weight_decay"]
    expected_values = [(lr, decay) for lr in (1e-4, 3e-4) for decay in (0, 0.5)]
    assert sorted(tuple(map(float, row.split()[2:4])) for row in rows) == expected_values

    summary_rows = json.loads(CliRunner().invoke(app, [*command, "--format", "json"]).stdout)
    query = """SELECT config -> 'settings' AS settings, centred_cos FROM (SELECT run, centred_cos FROM final
        WHERE dataset = 'holdout') JOIN (SELECT run, config FROM ledger WHERE kind = 'start') USING (run)"""
    runs = [json.loads(row["settings"]) | row for row in loopclip.ledger_sql(query, home=tmp_path)]
    holdout_rows = [
        summary for summary in summary_rows if (summary["dataset"], summary["score"]) == ("holdout", "centred_cos")
    ]
    assert {(summary["lr"], summary["weight_decay"]): summary["mean"] for summary in holdout_rows} == {
        (run["lr"], run["weight_decay"]): run["centred_cos"] for run in runs
    }


@pytest.mark.parametrize(("arm", "column"), [("affinity", "rotated_{}"), ("mse", "{}")])
def test_sweep_table_shows_metric_behind_normalized_score(bank, tmp_path, arm, column):
    summary_rows = loopclip.sweep(
        bank=bank.root, arms=arm, students="1b2i", steps=0, inherit=False, fit_head=False, seeds=0, home=tmp_path
    )
    (final_row,) = loopclip.ledger_sql("FROM final WHERE dataset = 'scenes-test'", home=tmp_path)
    primary_metric = final_row["headline"]
    assert f"{final_row[primary_metric]:.3f}" != f"{final_row[f'rotated_{primary_metric}']:.3f}"
    assert (
        build_sweep_table(summary_rows)[0][f"scenes-test {primary_metric}"]
        == f"{final_row[column.format(primary_metric)]:.3f}"
    )


def test_split_varied_parses_list_of_values_with_commas():
    varied = partition_sweep_options(
        {"steps": [3]}, ["betas=[[0.9,0.98]]", "where=['a IN (1,2)']", "betas=[[0.8,0.9]]"]
    )
    assert varied == ({"steps": 3}, {"betas": [[0.9, 0.98], [0.8, 0.9]], "where": ["a IN (1,2)"]})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"vary": {"speed_up": [2]}}, "Did you mean speedup"),
        ({"vary": {"lr": [0.1]}, "lr": 0.2}, "both set and varied"),
        ({"vary": {"lr": []}}, "no values"),
        ({"vary": {"lr": [0.1, -1]}}, "lr: "),
        ({"losses": {"nonesuch": 1}}, "Unknown loss term"),
    ],
)
def test_sweep_rejects_invalid_options_before_training(bank, tmp_path, keywords, message):
    with pytest.raises(loopclip.UserError, match=message):
        loopclip.sweep(bank=bank, home=tmp_path, **keywords)
    assert not (tmp_path / "runs").exists()
