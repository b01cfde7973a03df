"""Reading and appending one run's ledger, and mirroring it to TensorBoard.

A crash loses no row, and a resumed run duplicates none.
"""

import json
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from loopclip.ledgers.schema import COLUMNS, FORMAT_VERSION, LOSS_COLUMN_PREFIX, LOSS_VERSION_SEPARATOR
from loopclip.ledgers.views import write_ledger_views
from loopclip.runtime.console import to_json_compatible
from loopclip.runtime.errors import UserError

Row = dict[str, Any]
RECORDED_LIBRARIES = ("loopclip", "torch", "open_clip_torch", "numpy", "pillow")


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed RECORDED_LIBRARIES."""
    versions = {name: package.version for name in RECORDED_LIBRARIES for package in metadata.distributions(name=name)}
    return versions | {"python": platform.python_version()}


def read_ledger_rows(path: Path) -> list[Row]:
    """Return the rows of the ledger at `path`, or none if it does not exist. Truncated lines are skipped."""
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().split(b"\n")[:-1]:
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


class LedgerWriter:
    """Appends rows to the ledger at `path`. The caller must hold the run's write lock.

    Every row gets the columns in `identity`, and `on_append` is called with each row that is written.
    """

    def __init__(self, path: Path, identity: Mapping[str, Any], on_append: Callable[[Row], None] | None = None) -> None:
        self.path = path
        self.identity = identity
        self.on_append = on_append
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:  # drop a truncated last line, which would corrupt the next row
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
        self.rows = read_ledger_rows(path)
        self._row_keys = {_get_row_key(row) for row in self.rows}

    def has_row(self, kind: str, step: int, dataset: str | None = None) -> bool:
        """Return whether a row with this `kind`, `step` and `dataset`, and no `metric`, was written."""
        return (kind, step, dataset, None) in self._row_keys

    def append(self, kind: str, **values: Any) -> Row:
        """Build and return a row of `kind` from `values`. Write it unless an earlier attempt at this run did."""
        values = {name.partition(LOSS_VERSION_SEPARATOR)[0]: value for name, value in values.items()}
        undeclared_names = [name for name in values.keys() - COLUMNS.keys() if not name.startswith(LOSS_COLUMN_PREFIX)]
        assert not undeclared_names, f"undeclared columns: {undeclared_names}"
        # The first row names every column, for readers that infer the schema.
        row: Row = dict.fromkeys(COLUMNS if kind == "start" else ())
        row |= {**self.identity, "kind": kind, **values, "format_version": FORMAT_VERSION}
        row["time"] = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S")
        row = to_json_compatible(row)
        if kind == "eval_only" or _get_row_key(row) not in self._row_keys:
            with self.path.open("ab") as file:
                file.write(json.dumps(row, allow_nan=False).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            if kind == "start":  # only this row can add a column
                with suppress(UserError):  # the user's own or edited file stays
                    write_ledger_views(ledgers=self.path.parent)
            self.rows.append(row)
            self._row_keys.add(_get_row_key(row))
            if self.on_append:
                self.on_append(row)
        return row


def _get_row_key(row: Row) -> tuple[object, ...]:
    return row.get("kind"), row.get("step"), row.get("dataset"), row.get("metric")


@contextmanager
def open_tensorboard_logger(log_directory: Path) -> Iterator[Callable[[Row], None]]:
    """Yield an `on_append` callback that logs the float columns of `train` and `eval` rows to `log_directory`."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(log_directory)) as writer:

        def log_row(row: Row) -> None:
            if row["kind"] not in ("train", "eval"):
                return
            for column, value in row.items():
                if COLUMNS.get(column, "DOUBLE") == "DOUBLE" and value is not None:
                    writer.add_scalar(f"{row.get('dataset', 'train')}/{column}", value, row["step"])

        yield log_row
