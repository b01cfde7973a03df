"""SQL over ledgers: the table `ledger`, the view `final`, and a filter that selects runs."""

import glob
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from duckdb import DuckDBPyConnection

from loopclip.ledgers.schema import FORMAT_VERSION
from loopclip.ledgers.views import LEDGER_PATTERN, render_views_sql
from loopclip.runtime import sql
from loopclip.runtime.errors import UserError
from loopclip.runtime.workspace import PathLike, Workspace

# A row of `final` has both a run's cost and its score, so one predicate can refer to both.
MATCHING_RUNS_SQL = "SELECT DISTINCT run, setup FROM (FROM ledger UNION ALL FROM final) WHERE {predicate}"
DELETE_OTHER_RUNS_SQL = """
    DELETE FROM ledger WHERE (run, setup) NOT IN (SELECT (unnest(?::VARCHAR[]), unnest(?::VARCHAR[])))"""


def ledger_sql(query: str, *, ledgers: PathLike | None = None, home: PathLike | None = None) -> list[sql.Row]:
    """Run the SELECT `query` over the table `ledger` and the view `final`, and return its rows.

    It reads the file or directory `ledgers`, or else the ledgers of the workspace `home`.
    """
    with load_ledgers(find_ledger_files(ledgers, home)) as connection:
        return sql.select_rows(connection, query)


def find_ledger_files(ledgers: PathLike | None, home: PathLike | None) -> list[Path]:
    """Return the ledger files at the path `ledgers`, or else those of the workspace `home`."""
    search_path = Workspace(home).ledgers_directory if ledgers is None else Path(ledgers)
    ledger_paths = [search_path] if search_path.is_file() else sorted(search_path.rglob(LEDGER_PATTERN))
    if not ledger_paths:
        raise UserError(f"There are no ledgers in {search_path}. `loopclip distill` writes one for each run.")
    return ledger_paths


def load_ledgers(ledger_paths: Sequence[Path]) -> DuckDBPyConnection:
    """Load `ledger_paths` into an in-memory database, and return a connection that has no file access."""
    connection = sql.open_connection()
    with tempfile.TemporaryDirectory() as temporary_directory:
        # DuckDB binds every column again for each file, which takes ten times as long as reading a ledger.
        with Path(temporary_directory, "ledgers.jsonl").open("wb") as file:
            for path in ledger_paths:
                file.write(path.read_bytes() + b"\n")
        connection.execute(f"SET VARIABLE ledger_directory = {sql.quote_literal(glob.escape(temporary_directory))}")
        connection.execute(render_views_sql(ledger_paths))
    version_query = "SELECT run, format_version FROM ledger WHERE format_version > ?"
    unsupported_row = connection.execute(version_query, [FORMAT_VERSION]).fetchone()
    if unsupported_row:
        run_name, format_version = unsupported_row
        raise UserError(
            f"The ledger of {run_name} has a newer format ({format_version}) than this release reads "
            f"({FORMAT_VERSION}). Upgrade loopclip."
        )
    sql.restrict_file_access(connection)
    return connection


@dataclass(frozen=True)
class RunFilter:
    """Selects runs by the glob patterns `runs`, the name of their `bank`, and the SQL predicate `where`."""

    runs: Sequence[str] = ()
    bank: str | None = None
    where: str | None = None

    @property
    def predicate(self) -> str:
        """The SQL predicate, which is empty if every run matches."""
        conditions = []
        if self.runs:
            conditions.append(" OR ".join(f"run GLOB {sql.quote_literal(pattern)}" for pattern in self.runs))
        if self.bank:
            conditions.append(f"bank = {sql.quote_literal(self.bank)}")
        if self.where:
            conditions.append(f"\n{self.where}\n")  # on its own line, since it may end in a comment
        return " AND ".join(f"({condition})" for condition in conditions)

    def delete_other_runs(self, connection: DuckDBPyConnection) -> None:
        """Delete from the in-memory table of `connection` every run that has no matching row."""
        if not self.predicate:
            return
        try:
            matching_runs = sql.select_rows(connection, MATCHING_RUNS_SQL.format(predicate=self.predicate))
        except UserError as error:
            raise UserError(f"--where {self.where!r} is not a predicate on the table `ledger`: {error}") from error
        if not matching_runs:
            raise UserError(
                f'No run matches {self}. `loopclip ledger sql "SELECT DISTINCT run FROM ledger"` lists them.'
            )
        parameters = [[row[column] for row in matching_runs] for column in ("run", "setup")]
        connection.execute(DELETE_OTHER_RUNS_SQL, parameters)

    def __str__(self) -> str:
        return self.predicate.replace("\n", "")
