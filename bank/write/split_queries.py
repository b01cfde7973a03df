"""Reading and saving the results of the DuckDB queries that compute splits."""

from pathlib import Path

import numpy as np
from duckdb import DuckDBPyConnection, IOException

from loopclip.runtime import sql


def select_rows(db: DuckDBPyConnection, from_clause: str) -> np.ndarray:
    return np.asarray(db.execute(f"SELECT row FROM {from_clause} ORDER BY row").fetchnumpy()["row"])


def write_query_to_parquet(db: DuckDBPyConnection, query: str, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        db.execute(f"COPY ({query}) TO {sql.quote_literal(str(path))} (FORMAT parquet, COMPRESSION zstd)")
    except IOException as error:  # a full disk
        raise OSError(str(error)) from error
