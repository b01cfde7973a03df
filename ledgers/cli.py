"""The `loopclip ledger` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from loopclip.runtime.cli_options import ForceOption, FormatOption, HomeOption
from loopclip.runtime.console import PrintFormat, print_rows

app = Typer(help="Query the rows that runs have recorded.", no_args_is_help=True)

LedgersOption = Annotated[
    Path | None, Option(help="Read this ledger file or directory. The default is the workspace's ledgers.")
]


@app.command()
def sql(
    query: Annotated[str, Argument(help="Run this SELECT statement, in DuckDB's SQL.")],
    ledgers: LedgersOption = None,
    output_format: FormatOption = PrintFormat.table,
    home: HomeOption = None,
) -> None:
    """Query the table `ledger`, or the view `final` of each finished run's latest scores.

    Example: loopclip ledger sql "SELECT run, dataset, zero_shot FROM final"
    """
    from loopclip.ledgers.query import ledger_sql

    print_rows(ledger_sql(query, ledgers=ledgers, home=home), output_format)


@app.command()
def views(
    ledgers: Annotated[
        Path | None, Option(help="Write into this directory of ledgers. The default is the workspace's.")
    ] = None,
    force: ForceOption = False,
    home: HomeOption = None,
) -> None:
    """Write views.sql, which defines `ledger` and `final` in stock DuckDB. Every new run writes it too.

    Example: loopclip ledger views --ledgers copied-ledgers/
    """
    from loopclip.ledgers.views import write_ledger_views

    print(write_ledger_views(ledgers=ledgers, force=force, home=home))
