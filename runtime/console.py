"""Console output: results on stdout as a table, JSON or CSV, and messages and progress on stderr.

Only rank 0 prints.
"""

import csv
import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from enum import StrEnum
from types import TracebackType
from typing import Any

import rich.progress
from rich.console import Console

from loopclip.runtime.parallel import Item, get_rank_and_world_size

# A spreadsheet evaluates a cell that starts with one of these as a formula.
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
MAX_DISPLAYED_LIST_LENGTH = 24
TRUNCATED_LIST_LENGTH = 4
CONTROL_CHARACTER_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}
REDRAW_INTERVAL_SECONDS = 0.2
LOG_INTERVAL_SECONDS = 15.0


class PrintFormat(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


def _is_main_process() -> bool:
    rank, _ = get_rank_and_world_size()
    return rank == 0


def log_info(message: str) -> None:
    """Print `message` to stderr."""
    if _is_main_process():
        print(message, file=sys.stderr, flush=True)


def print_rows(rows: Sequence[Mapping[str, Any]], output_format: PrintFormat = PrintFormat.table) -> None:
    """Print `rows` to stdout in `output_format`. The keys of the first row are the columns."""
    if not _is_main_process():
        return
    if output_format == PrintFormat.json:
        print(json.dumps(to_json_compatible(rows), default=str))
    elif not rows:
        print("No rows.", file=sys.stderr)
    elif output_format == PrintFormat.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(map(_format_csv_cell, rows[0]))
        writer.writerows(map(_format_csv_cell, row.values()) for row in rows)
    else:
        _print_table(rows)


def to_json_compatible(value: Any) -> Any:
    """Convert `value` recursively to JSON types. NaN and infinity, which JSON lacks, become None."""
    if isinstance(value, Mapping):
        return {str(key): to_json_compatible(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_compatible(item) for item in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value


def format_cell(value: object) -> str:
    """Format `value` for a table: floats get four decimals, long lists are cut, and control characters are escaped."""
    if isinstance(value, list | tuple):
        if len(value) > MAX_DISPLAYED_LIST_LENGTH:
            return f"[{', '.join(map(format_cell, value[:TRUNCATED_LIST_LENGTH]))}, … {len(value)} in all]"
        return f"[{', '.join(map(format_cell, value))}]"
    if isinstance(value, float):
        return f"{value:.2e}" if 0 < abs(value) < 5e-4 else f"{value:.4f}"
    return "-" if value is None else str(value).translate(CONTROL_CHARACTER_ESCAPES)


def _format_csv_cell(value: object) -> object:
    if isinstance(value, list | tuple | dict):
        return json.dumps(to_json_compatible(value), default=str)
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_PREFIXES) else value


def _print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    # Plain padding, not rich.Table: no cell is wrapped or truncated, and a million rows print in seconds.
    columns = []
    for name in rows[0]:
        cells = [format_cell(name), *(format_cell(row[name]) for row in rows)]
        width = max(map(len, cells))
        cells.insert(1, "-" * width)
        is_text = any(isinstance(row[name], str | list | tuple) for row in rows)
        columns.append([cell.ljust(width) if is_text else cell.rjust(width) for cell in cells])
    print("\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True)))


class Progress:
    """A count of `total` items with its rate and remaining time: a bar on a terminal, and periodic lines in a log.

    `completed` is the count from which a resumed task starts. The attribute `suffix` is appended to the line.
    """

    def __init__(self, title: str, total: int, unit: str, completed: int = 0) -> None:
        self.title = title
        self.total = total
        self.unit = unit
        self.completed = completed
        self.initial_completed = completed
        self.suffix = ""
        self.start_time = time.monotonic()
        self.last_display_time = self.start_time
        self.is_interactive = sys.stderr.isatty() and _is_main_process()

    def __enter__(self) -> "Progress":
        if self.is_interactive:
            self.bar = rich.progress.Progress(
                rich.progress.BarColumn(bar_width=20),
                rich.progress.TextColumn("{task.description}", markup=False),  # a title can contain user text
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self.task_id = self.bar.add_task(self.title, total=self.total, completed=self.completed)
            self.bar.start()
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self.is_interactive:
            self.bar.stop()
        if self.completed > self.initial_completed:
            log_info(self._format_line())

    def advance(self, count: int = 1) -> None:
        """Add `count` completed items."""
        self.completed += count
        self._update_display()

    def track(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items`, and count each one after the consumer has processed it."""
        for item in items:
            yield item
            self.advance()

    def track_subtask(self, unit: str) -> Callable[[int], None]:
        """Return a callback that counts other work in `unit` on the same line, so that the display keeps updating."""
        subtask_completed = 0

        def advance_subtask(count: int) -> None:
            nonlocal subtask_completed
            subtask_completed += count
            self._update_display(f"; now at {subtask_completed:,} {unit}")

        return advance_subtask

    def reset_rate(self) -> None:
        """Measure the rate from now on, as after warm-up steps that were slower than the rest."""
        self.initial_completed = self.completed
        self.start_time = time.monotonic()

    def _update_display(self, subtask_status: str = "") -> None:
        now = time.monotonic()
        if now - self.last_display_time < (REDRAW_INTERVAL_SECONDS if self.is_interactive else LOG_INTERVAL_SECONDS):
            return
        self.last_display_time = now
        line = self._format_line() + subtask_status
        if self.is_interactive:
            self.bar.update(self.task_id, completed=self.completed, description=line)
        else:
            log_info(line)

    def _format_line(self) -> str:
        rate = max(self.completed - self.initial_completed, 1) / max(time.monotonic() - self.start_time, 1e-6)
        remaining_time = timedelta(seconds=round((self.total - self.completed) / rate))
        counts = f"{self.completed:,}/{self.total:,} {self.unit}"
        return f"{self.title}: {counts}, {rate:,.1f}/s, {remaining_time} left{self.suffix}"
