"""The benchmark behind the README's plot."""

import json
from xml.etree import ElementTree

import pytest
from typer import BadParameter

import loopclip
from benchmarks import retention, retention_plot


def test_compute_score_ratio_matches_hand_computation():
    teacher_scores = {"zero_shot": None, "i2t_r1": 0.8, "t2i_r1": 0.5}
    assert retention.compute_score_ratio({"i2t_r1": 0.4, "t2i_r1": 0.5}, teacher_scores) == pytest.approx(0.75)
    assert retention.compute_score_ratio({"zero_shot": 0.3}, teacher_scores | {"zero_shot": 0.6}) == pytest.approx(0.5)
    with pytest.raises(BadParameter, match="class names or captions"):
        retention.compute_score_ratio({}, {})


def test_measure_retention_scores_teacher_as_one_and_reads_student_from_ledger(
    train, varied_bank, varied_teacher, tmp_path
):
    train(bank=varied_bank.root, name="student")
    rows = retention.measure_retention(["student"], varied_bank.root, ["scenes-test"], [16], [varied_teacher], tmp_path)
    rows_by_kind = {row["kind"]: row for row in rows}
    query = "SELECT zero_shot / teacher_zero_shot AS ratio FROM final WHERE dataset = 'scenes-test'"
    assert rows_by_kind["student"]["retention"] == pytest.approx(loopclip.ledger_sql(query, home=tmp_path)[0]["ratio"])
    assert rows_by_kind["rival"]["retention"] == pytest.approx(1)
    assert rows_by_kind["baseline"]["gmacs"] < rows_by_kind["rival"]["gmacs"] / 2
    with pytest.raises(BadParameter, match="no evaluation set missing"):
        retention.measure_retention(["student"], varied_bank.root, ["missing"], [], [], tmp_path)


def test_plot_has_one_panel_per_dataset(tmp_path):
    points = [("photos", 8, 0.5), ("photos", 2, 0.9), ("drawings", 4, 0.7)]
    rows = [
        {"kind": "student", "model": "run", "dataset": dataset, "measured_speedup": speedup, "retention": ratio}
        for dataset, speedup, ratio in points
    ]
    figure = retention_plot.draw_figure(rows, [])
    curves = {
        axes.get_title(): line.get_xydata().tolist()
        for axes in figure.axes
        for line in axes.lines
        if line.get_label() == "students"
    }
    assert curves == {"photos": [[2, 0.9], [8, 0.5]], "drawings": [[4, 0.7]]}

    (tmp_path / "rows.json").write_text(json.dumps(rows))
    retention_plot.main([tmp_path / "rows.json"], tmp_path / "plot.svg", ["First", "Second"])
    assert {"First", "Second"} <= set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
