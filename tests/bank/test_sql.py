"""SQL on banks and ledgers is read-only at every entry point."""

import pytest

import loopclip
from loopclip import UserError
from loopclip.bank.query import select_training_rows
from loopclip.bank.store.reader import Bank

WRITE_QUERY_TEMPLATES = [
    "COPY (SELECT 1) TO '{file}'",
    "SELECT 1; SELECT 2",
    "WITH a AS (COPY (SELECT 1) TO '{file}') SELECT 1",
    "SELECT (WITH a AS (COPY (SELECT 1) TO '{file}') SELECT 1)",
    "SUMMARIZE WITH a AS (COPY (SELECT 1) TO '{file}') SELECT 1",
    "FROM query('WITH a AS (COPY (SELECT 1) TO ''{file}'') SELECT 1')",
    "FROM json_execute_serialized_sql(json_serialize_sql('WITH a AS (COPY (SELECT 1) TO ''{file}'') SELECT 1'))",
    "FROM system.main.\"Enable_Logging\"(storage = 'file', storage_path = '{file}.csv')",
    "FROM range(1), LATERAL enable_profiling(save_location = '{file}')",
    "WITH a AS (DELETE FROM ledger RETURNING 1) SELECT 1",
]


@pytest.mark.parametrize("template", WRITE_QUERY_TEMPLATES)
def test_sql_entry_points_reject_writes(bank_copy, contents, tmp_path, template):
    query = template.format(file=bank_copy / "manifest.json")
    original_files = contents(bank_copy)
    (tmp_path / "run.jsonl").write_text('{"run": "a"}\n')
    with pytest.raises(UserError, match="read-only"):
        loopclip.bank_sql(query, bank=bank_copy)
    with pytest.raises(UserError, match="read-only"):
        loopclip.ledger_sql(query, ledgers=tmp_path / "run.jsonl")
    with pytest.raises(UserError, match=r"read-only|syntax error"):
        select_training_rows(Bank(bank_copy), f"EXISTS ({query})")
    assert contents(bank_copy) == original_files


def test_bank_sql_rejects_files_outside_bank(bank, scenes):
    with pytest.raises(UserError, match="Permission"):
        loopclip.bank_sql(f"FROM read_text('{scenes}/train.csv')", bank=bank.root)


@pytest.mark.parametrize(
    ("query", "column", "expected_values"),
    [
        ("SHOW TABLES", "name", {"samples", "captions", "image_embeddings"}),
        ("DESCRIBE samples", "column_name", {"key", "split", "label"}),
        ("SUMMARIZE captions", "column_name", {"key", "text"}),
        (
            "SELECT 'COPY_QUERY_NODE' AS type FROM samples, unnest([1, 2]) UNION ALL SELECT 'b'",
            "type",
            {"COPY_QUERY_NODE", "b"},
        ),
        ("WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t WHERE n < 3) FROM t;", "n", {1, 2, 3}),
        ("FROM information_schema.columns", "table_name", {"samples", "views", "skipped"}),
    ],
)
def test_bank_sql_accepts_read_only_queries(bank, query, column, expected_values):
    assert expected_values <= {row[column] for row in loopclip.bank_sql(query, bank=bank.root)}
