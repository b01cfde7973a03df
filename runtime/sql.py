"""DuckDB connections on which a user's query can only read the tables that it is given."""

import glob
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import duckdb

from loopclip.runtime.errors import UserError

Row = dict[str, Any]

READ_ONLY_MESSAGE = "Only one SELECT statement can be run: these tables are read-only."
ALLOWED_QUERY_NODES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}
# Other table functions change settings, write logs and profiles, or run a string as SQL.
ALLOWED_TABLE_FUNCTIONS = {
    *("range", "generate_series", "unnest", "repeat", "json_each", "json_tree", "histogram", "histogram_values"),
    *("read_parquet", "parquet_scan", "parquet_metadata", "parquet_schema", "read_json", "read_json_auto"),
    *("read_text", "read_blob", "glob", "pragma_table_info"),
    *("duckdb_tables", "duckdb_views", "duckdb_columns", "duckdb_functions", "duckdb_settings"),
}


def open_connection(**config: str | int) -> duckdb.DuckDBPyConnection:
    """Open an in-memory database with the DuckDB settings `config`. It never downloads or loads an extension."""
    offline_config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(config={**offline_config, "python_enable_replacements": False, **config})
    connection.execute("SET enable_progress_bar = false")
    return connection


def quote_literal(text: str) -> str:
    """Quote `text` as a SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def format_file_list(paths: Iterable[Path]) -> str:
    """Format `paths` as a SQL list. DuckDB reads each as a glob pattern, so brackets and asterisks are escaped."""
    return f"[{', '.join(quote_literal(glob.escape(str(path.resolve()))) for path in paths)}]"


def format_parquet_scan(paths: Iterable[Path]) -> str:
    """Return a SQL table expression that reads the Parquet files `paths`, matching their columns by name."""
    return f"read_parquet({format_file_list(paths)}, union_by_name = true, hive_partitioning = false)"


def restrict_file_access(connection: duckdb.DuckDBPyConnection, allowed_directory: Path | None = None) -> None:
    """Permanently deny `connection` access to all files outside `allowed_directory`."""
    if allowed_directory is not None:
        resolved_path = str(allowed_directory.resolve())
        connection.execute("SET allowed_directories = ?", [[resolved_path, glob.escape(resolved_path)]])
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")


def execute_select(connection: duckdb.DuckDBPyConnection, query: str) -> duckdb.DuckDBPyConnection:
    """Execute `query`, which must be one read-only SELECT, and return `connection` for fetching the result."""
    try:
        statements = connection.extract_statements(query)
        if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
            raise UserError(READ_ONLY_MESSAGE)
        (syntax_tree,) = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()[0]
        if json.loads(syntax_tree, object_hook=_check_node_is_read_only)["error"]:
            raise UserError(READ_ONLY_MESSAGE)
        return connection.execute(statements[0])
    except RecursionError:
        raise UserError("This query is nested too deeply. Use IN (…) or a join in place of a long chain.") from None
    except duckdb.Error as error:
        raise UserError(f"{error}\nSHOW TABLES lists the tables, and DESCRIBE a table's columns.") from error


def _check_node_is_read_only(node: dict[str, Any]) -> dict[str, Any]:
    """Validate and return one syntax tree `node`. DuckDB classifies a query with a nested COPY or INSERT as SELECT."""
    node_type = str(node.get("type"))
    if node_type.endswith("_NODE") and node_type not in ALLOWED_QUERY_NODES:
        raise UserError(READ_ONLY_MESSAGE)
    if node.get("function_name", "").lower() == "json_serialize_plan":
        raise UserError(READ_ONLY_MESSAGE)
    if node_type == "TABLE_FUNCTION":
        function_name = node["function"].get("function_name", "")
        if function_name.lower() not in ALLOWED_TABLE_FUNCTIONS:
            raise UserError(f"The table function {function_name} cannot be used: these tables are read-only.")
    return node


def select_rows(connection: duckdb.DuckDBPyConnection, query: str) -> list[Row]:
    """Execute the SELECT `query` and return its rows. A repeated column name gets trailing underscores."""
    result = execute_select(connection, query)
    column_names: list[str] = []
    for name, *_ in result.description:
        while name in column_names:
            name += "_"
        column_names.append(name)
    try:
        return [dict(zip(column_names, values, strict=True)) for values in result.fetchall()]
    except duckdb.Error as error:  # results are streamed, so a later row can still fail
        raise UserError(str(error)) from error
