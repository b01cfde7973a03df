"""views.sql: the definitions of `ledger` and `final`, which both loopclip and stock DuckDB run."""

import re
from collections.abc import Iterable
from pathlib import Path
from string import Template

from loopclip.ledgers.schema import COLUMNS, LOSS_COLUMN_PREFIX
from loopclip.runtime.errors import UserError
from loopclip.runtime.output_files import write_output_file
from loopclip.runtime.workspace import PathLike, Workspace

VIEWS_FILENAME = "views.sql"
LEDGER_PATTERN = "[!.]*.jsonl"
COST_COLUMNS = [name for name in COLUMNS if re.fullmatch(r".+_(gmacs|ms)|teacher_.+_params", name)]
# `final` copies these from a run's `start` and `end` rows, so that comparing a score with its cost needs no join.
RUN_COLUMNS = ["status", "parent", "reuse", *COST_COLUMNS]


def write_ledger_views(*, ledgers: PathLike | None = None, force: bool = False, home: PathLike | None = None) -> Path:
    """Write views.sql into the directory `ledgers`, or else beside the ledgers of the workspace `home`.

    Return its path. `force` replaces a file that loopclip did not write, or that was edited since.
    """
    directory = Workspace(home).ledgers_directory if ledgers is None else Path(ledgers).expanduser()
    ledger_paths = sorted(directory.glob(LEDGER_PATTERN))
    if not ledger_paths:
        raise UserError(
            f"There are no ledgers in the directory {directory}. `loopclip distill` writes one for each run."
        )
    views_path = directory / VIEWS_FILENAME
    content = render_views_sql(ledger_paths).encode()
    if not views_path.is_file() or views_path.read_bytes() != content:
        with write_output_file(views_path, "ledger views", force) as temporary_path:
            temporary_path.write_bytes(content)
    return views_path


def render_views_sql(ledger_paths: Iterable[Path]) -> str:
    """Return the SQL script, with a column for each loss term in `ledger_paths` after the declared ones."""
    column_types = dict(COLUMNS)
    for path in ledger_paths:
        with path.open(encoding="utf-8", errors="replace") as file:
            first_line = file.readline()  # it names all of a ledger's columns
        column_types |= dict.fromkeys(re.findall(rf'"({LOSS_COLUMN_PREFIX}[a-z0-9_]+)": ', first_line), "DOUBLE")
    template = Template(Path(__file__).with_name("views_template.sql").read_text(encoding="utf-8"))
    return template.substitute(
        column_types=",\n        ".join(f"'{name}': '{sql_type}'" for name, sql_type in column_types.items()),
        run_columns=", ".join(f"'{name}'" for name in RUN_COLUMNS),
        replaced_columns=",\n    ".join(f"coalesce(scores.{name}, runs.{name}) AS {name}" for name in RUN_COLUMNS),
    )
