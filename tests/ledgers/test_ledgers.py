"""Queries and the report, over synthetic ledgers."""

import json
import random
import re
import shutil
import zlib
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import duckdb
import pytest

import loopclip
from loopclip import write_report
from loopclip.ledgers import charts
from loopclip.ledgers.charts import find_pareto_frontier
from loopclip.ledgers.query import find_ledger_files, load_ledgers
from loopclip.ledgers.schema import METRIC_PREFIXES
from loopclip.ledgers.summary import summarize_seed_groups
from loopclip.ledgers.writer import LedgerWriter
from loopclip.runtime.sql import select_rows

STEP_COUNT = 100
BATCH_SIZE = 32
LABELED_DATASET = {"images": 1000, "captions": 0, "classes": 10, "metrics": ["zero_shot"]}
CAPTIONED_DATASET = {"images": 500, "captions": 2500, "classes": 0, "metrics": ["i2t_r1", "t2i_r1"]}
REPOSITORY_ROOT = Path(__file__).parents[2]
REFERENCE_DIRECTORY = REPOSITORY_ROOT / "ledgers/reference"


def make_eval_columns(name, dataset, score, rotated=None, **extra_columns):
    row = {"dataset": name, "loops": 4, **{key: dataset[key] for key in ("images", "captions", "classes")}}
    for column in [*dataset["metrics"], "agree_cos", "eff_rank"]:
        values = (score, score if rotated is None else rotated, 0.9, None, 0.1)  # with no constant baseline
        for prefix, value in zip(METRIC_PREFIXES.values(), values, strict=True):
            row[prefix + column] = value and value * (100 if column == "eff_rank" else 1)
    return row | extra_columns


def write_run(
    ledger_directory,
    run,
    score=0.5,
    *,
    rotated=None,
    status="finished",
    seed=0,
    arm="mse",
    student="3b4i",
    bank="pets",
    teacher="dfn2b",
    parameter_count=2_000_000,
    datasets=None,
    eval_steps=(STEP_COUNT,),
    bar=None,
    setup=None,
    gmacs=None,
    latency_ms=None,
    hardware="a CPU",
    text_gmacs=None,
    keeps_rotation=False,
    **settings,
):
    """Write the ledger of a synthetic run, and return its writer. With `status=None` the run is unfinished."""
    setup = setup or f"{zlib.crc32(repr((bank, teacher, arm, student, parameter_count, settings)).encode()):08x}"
    identity = {"run": run, "bank": bank, "teacher": teacher, "recipe": "default", "arm": arm, "seed": seed}
    identity |= {"student": student, "text": "frozen", "setup": setup, "vision_params": parameter_count, "width": 192}
    ledger = LedgerWriter(ledger_directory / f"{zlib.crc32(run.encode())}.jsonl", identity)
    rng = random.Random(run)

    def append_row(kind, step, **values):
        ledger.append(kind, step=step, samples=step * BATCH_SIZE, seconds=step / 2, **values)

    config = {"settings": {"steps": STEP_COUNT, "batch_size": BATCH_SIZE, "lr": 0.001, "where": None} | settings}
    config |= {"keeps_rotation": keeps_rotation, "shape": {"vision": {"layout": {"phases": [[1, 1], [3, 4]]}}}}
    metadata = {"bank_revision": 1, "train_images": 5000, "teacher_vision_params": 86_000_000, "text_gmacs": text_gmacs}
    append_row("start", 0, config=config, versions={"torch": "2.11"}, hardware=hardware, vision_gmacs=gmacs, **metadata)
    for step in range(10, STEP_COUNT + 1, 10):
        loss = 1.5**step if status == "diverged" else 20 / step + rng.random() / 10
        append_row("train", step, lr=0.001, loss=loss, loss_mse=loss)
        for name, dataset in (datasets or {"cats": LABELED_DATASET}).items() if step in eval_steps else ():
            step_score = score and score * (step / STEP_COUNT) ** 0.5
            append_row("eval", step, **make_eval_columns(name, dataset, step_score, rotated, bar=bar))
    if status:
        append_row("end", STEP_COUNT, status=status, vision_ms=latency_ms, teacher_vision_ms=latency_ms and 90)
    return ledger


def append_eval_only_row(ledger, loops, score, name="cats", dataset=LABELED_DATASET, cka=None):
    layers = {"layers": [3, 7, 11], "layer_cka": cka} if cka else {}
    ledger.append("eval_only", step=STEP_COUNT, **make_eval_columns(name, dataset, score, loops=loops), **layers)


def test_truncated_line_loses_no_other_row(tmp_path):
    path = write_run(tmp_path, "a").path
    row_count = len(path.read_text().splitlines())
    with path.open("a") as file:
        file.write('{"run": "a", "kind": "ev')
    assert len(loopclip.ledger_sql("FROM ledger", ledgers=tmp_path)) == row_count
    LedgerWriter(path, {"run": "a"}).append("eval_only", zero_shot=float("nan"))
    assert loopclip.ledger_sql("SELECT zero_shot FROM ledger", ledgers=tmp_path)[row_count:] == [{"zero_shot": None}]


def test_final_has_only_last_scores_of_finished_runs(tmp_path):
    ledger_directory = tmp_path / "lr=3" / "r[1]"  # neither a partition nor a pattern
    append_eval_only_row(write_run(ledger_directory, "finished", 0.5, eval_steps=(50, STEP_COUNT)), 8, 0.9)
    write_run(ledger_directory, "diverged", 0.9, status="diverged")
    write_run(ledger_directory, "unfinished", 0.9, status=None)
    assert loopclip.ledger_sql("SELECT run, zero_shot FROM final", ledgers=ledger_directory) == [
        {"run": "finished", "zero_shot": 0.5}
    ]
    assert loopclip.ledger_sql("SELECT max(lr) AS lr FROM ledger", ledgers=ledger_directory) == [{"lr": 0.001}]


def test_report_is_self_contained_escapes_text_and_separates_seed_groups(tmp_path):
    datasets = {"<script>$x_": LABELED_DATASET, "captions": CAPTIONED_DATASET}
    for seed, score in enumerate((0.4, 0.6)):
        ledger = write_run(
            tmp_path, f"a{seed}", score, seed=seed, datasets=datasets, eval_steps=(50, STEP_COUNT), teacher="<b>"
        )
    append_eval_only_row(ledger, 8, 0.3, "captions", CAPTIONED_DATASET, cka=[0.9, 0.5, 0.2])
    write_run(tmp_path, "other", 0.8, lr=0.1, datasets=datasets, teacher="<b>")
    page = loopclip.write_report(ledgers=tmp_path, out=tmp_path / "r.html").read_text()
    assert re.search(r"0.500</span>\s*<small>sd 0.141", page) and "0.800" in page and page.count("<svg") >= 8
    assert not re.search(r'<script>\$|<b>|<link|src=|href="http', page)


def test_final_includes_run_costs(tmp_path):
    write_run(tmp_path, "a", gmacs=0.5, latency_ms=3)
    query = "SELECT vision_gmacs, vision_ms, teacher_vision_ms, kept FROM final"
    assert list(loopclip.ledger_sql(query, ledgers=tmp_path)[0].values()) == [0.5, 3, 90, None]


@pytest.mark.parametrize("seed", range(5))
def test_pareto_frontier_is_non_dominated_points(seed):
    rng = random.Random(seed)
    points = list({(rng.randrange(9), rng.randrange(9)) for _ in range(15)})
    expected = [a for a in points if not any(b != a and b[0] <= a[0] and b[1] >= a[1] for b in points)]
    assert [points[index] for index in find_pareto_frontier(points)] == sorted(expected)


def test_svg_files_have_legends_and_separate_hardware(tmp_path):
    write_run(tmp_path, "a", 0.5, arm="<a&$", gmacs=0.5, latency_ms=3)
    write_run(tmp_path, "b", 0.7, arm="fd", gmacs=2, latency_ms=1, hardware="a GPU")
    write_report(ledgers=tmp_path, out=tmp_path / "r.html", figures=tmp_path / "figures")
    svg_texts = {path.stem: " ".join(ElementTree.parse(path).getroot().itertext()) for path in tmp_path.glob("*/*.svg")}
    assert "1  b, fd · 3b4i" in svg_texts["pets-gmacs-cats"] and "2  a, <a&$ · 3b4i" in svg_texts["pets-gmacs-cats"]
    latency_texts = [text for name, text in svg_texts.items() if "latency" in name]
    assert sorted(("<a&$" in text, "fd ·" in text) for text in latency_texts) == [(False, True), (True, False)]


def test_report_shows_only_matching_runs(tmp_path):
    write_run(tmp_path, "run-one", 0.5, gmacs=1, status=None)
    write_run(tmp_path, "run-two", 0.7, gmacs=1, arm="fd")
    write_run(tmp_path, "run-six", 0.7, gmacs=4, bank="it's")

    def get_reported_runs(**options):
        page = write_report(ledgers=tmp_path, out=tmp_path / "r.html", **options).read_text()
        return set(re.findall("run-(one|two|six)", page))

    assert (get_reported_runs(runs="*-o?e"), get_reported_runs(bank="it's")) == ({"one"}, {"six"})
    assert get_reported_runs(where="zero_shot > 0.6 AND vision_gmacs < 2") == {"two"}
    for where, message in (("false", "No run matches"), ("1); DROP TABLE ledger; SELECT (1", "not a predicate")):
        with pytest.raises(loopclip.UserError, match=message):
            get_reported_runs(where=where)


def test_report_replaces_only_its_unedited_page(tmp_path):
    write_run(tmp_path, "a", status=None, eval_steps=())
    options = {"ledgers": tmp_path, "out": tmp_path / "r.html"}
    write_report(**options)
    write_report(**options).write_text("my notes")
    with pytest.raises(loopclip.UserError, match="--force"):
        write_report(**options)
    assert options["out"].read_text() == "my notes"
    assert "loopclip report" in write_report(**options, force=True).read_text()


def test_report_has_thumbnails_of_worst_images_if_bank_is_available(train, bank, tmp_path):
    keys = [key for row in train().scores for key in row["worst_keys"]]
    for options, expected_keys in (({"bank": bank}, keys), ({"bank": bank, "images": False}, []), ({}, [])):
        page = write_report(home=tmp_path, **options).read_text()
        assert re.findall('<img alt="(.*?)"', page) == expected_keys and all(key in page for key in keys)


def connect_to_stock_duckdb(ledger_directory):
    connection = duckdb.connect()
    connection.execute("SET VARIABLE ledger_directory = ?", [str(ledger_directory)])
    return connection.execute((ledger_directory / "views.sql").read_text("utf-8"))


def test_documented_queries_return_the_same_values_in_stock_duckdb(tmp_path):
    ledger_directory = shutil.copytree(REFERENCE_DIRECTORY, tmp_path / "copy")
    loopclip.write_ledger_views(ledgers=ledger_directory)
    stock_connection = connect_to_stock_duckdb(ledger_directory)
    queries = re.findall(r"```sql\n(.*?)```", (REPOSITORY_ROOT / "docs/ledger.md").read_text("utf-8"), re.S)
    assert len(queries) >= 10
    with load_ledgers(find_ledger_files(REFERENCE_DIRECTORY, None)) as connection:
        for query in queries:
            rows = select_rows(connection, query)
            assert rows, query
            assert [column for column in rows[0] if all(row[column] is None for row in rows)] == [], query
            assert Counter(stock_connection.sql(query).fetchall()) == Counter(tuple(row.values()) for row in rows)


def test_final_matches_last_scores_in_reference_ledgers():
    columns = ("run", "setup", "dataset", "zero_shot", "agree_cos")
    rows = [
        json.loads(line) for path in REFERENCE_DIRECTORY.rglob("*.jsonl") for line in path.read_bytes().splitlines()
    ]
    last_steps = {
        (row["run"], row["setup"], row["step"]) for row in rows if row.get("status") == "finished" and "task" not in row
    }
    expected = Counter(
        tuple(row.get(column) for column in columns)
        for row in rows
        if row["kind"] == "eval" and (row["run"], row["setup"], row["step"]) in last_steps
    )
    actual = loopclip.ledger_sql(f"SELECT {', '.join(columns)} FROM final", ledgers=REFERENCE_DIRECTORY)
    assert expected
    assert Counter(tuple(row.values()) for row in actual) == expected


def test_new_run_updates_views_file_unless_it_was_edited(tmp_path, monkeypatch):
    write_run(tmp_path, "a")
    ledger = LedgerWriter(tmp_path / "b.jsonl", {"run": "b"})
    ledger.append("start", loss_custom=None)
    ledger.append("train", loss_custom=2.0)
    monkeypatch.chdir(tmp_path)
    connection = duckdb.connect().execute(Path("views.sql").read_text("utf-8"))
    assert connection.sql("SELECT max(loss_custom), (SELECT run FROM final) FROM ledger").fetchall() == [(2.0, "a")]
    Path("views.sql").write_text("-- my views")
    write_run(tmp_path, "c")
    assert Path("views.sql").read_text() == "-- my views"
    assert len(loopclip.ledger_sql("FROM final", ledgers=tmp_path)) == 2


@pytest.mark.parametrize("seed", range(3))
def test_final_takes_latest_evaluation_of_trained_model(tmp_path, seed):
    rng = random.Random(seed)
    expected = {}
    for run, status, eval_steps in (("a", "finished", [STEP_COUNT]), ("b", "finished", []), ("c", None, [STEP_COUNT])):
        ledger = write_run(tmp_path, run, 0.5, status=status, eval_steps=eval_steps, gmacs=2)
        if status and eval_steps:
            expected[run, "cats"] = 0.5
        for _ in range(12):
            name = rng.choice(["cats", "dogs"])
            loop_count = rng.choice([4, 8])
            step = rng.choice([50, STEP_COUNT])
            score = rng.random()
            ledger.append("eval_only", step=step, **make_eval_columns(name, LABELED_DATASET, score, loops=loop_count))
            if status and loop_count == 4 and step == STEP_COUNT:
                expected[run, name] = score
    rows = connect_to_stock_duckdb(tmp_path).sql("SELECT run, dataset, zero_shot, vision_gmacs FROM final").fetchall()
    assert rows == sorted((*key, score, 2) for key, score in expected.items())


def test_seeds_scored_on_different_images_are_not_averaged(tmp_path):
    write_run(tmp_path, "a0", 0.4)
    append_eval_only_row(write_run(tmp_path, "a1", 0.6, seed=1), 4, 0.2, dataset=LABELED_DATASET | {"images": 50})
    with load_ledgers(find_ledger_files(tmp_path, None)) as connection:
        rows = [row for row in summarize_seed_groups(connection) if row["score"] == "zero_shot"]
    assert [(row["mean"], row["seeds"]) for row in rows] == [(0.2, 1)]


def read_conclusion(ledger_directory, **options):
    page = write_report(ledgers=ledger_directory, out=ledger_directory / "r.html", **options).read_text()
    return page.partition('id="conclusion"')[2].partition("<p>")[0]


def test_conclusion_names_best_run_whatever_else_it_was_scored_on(tmp_path):
    best_ledger = write_run(tmp_path, "best-run", 0.7, gmacs=2, latency_ms=45)
    write_run(tmp_path, "other-run", 0.6, arm="fd")
    columns = make_eval_columns("hard", LABELED_DATASET, 0.1, se_zero_shot=0.012)
    best_ledger.append("eval_only", step=STEP_COUNT, **columns)
    conclusion = read_conclusion(tmp_path)
    assert "best-run: the best of 2" in conclusion and "other-run" not in conclusion
    assert "45.0 ms (50.0% of" in conclusion and "0.100 ± 0.012" in conclusion


def test_cost_charts_plot_loaded_score_against_trained_tower(tmp_path, monkeypatch):
    points_by_label = {}
    render_chart = charts._render_chart

    def record_points(axes, seed_groups, caption):
        points_by_label[axes.get_xlabel()] = axes.collections[-1].get_offsets().tolist()
        return render_chart(axes, seed_groups, caption)

    monkeypatch.setattr(charts, "_render_chart", record_points)
    write_run(tmp_path, "rotated-run", 0.1, rotated=0.8, gmacs=2, keeps_rotation=True)
    write_run(tmp_path, "text-run", 0.6, student="frozen", gmacs=17, text_gmacs=0.7)
    conclusion = read_conclusion(tmp_path)
    assert points_by_label["GMACs of the image tower"] == [[2, 0.8]]
    assert points_by_label["GMACs of the text tower"] == [[0.7, 0.6]]
    assert "scores 0.800" in conclusion and "text tower takes 0.7 GMACs" in conclusion
