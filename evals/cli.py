"""The `report` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from loopclip.ledgers.cli import LedgersOption
from loopclip.runtime.cli_options import ForceOption, HomeOption


def report(
    runs: Annotated[
        list[str] | None, Argument(help="Include only these runs. A name may contain * and ?. Default: all runs.")
    ] = None,
    bank: Annotated[
        str | None, Option(help="Include only the runs on the bank with this name or directory. Default: all banks.")
    ] = None,
    where: Annotated[
        str | None, Option(help="Include only the runs with a ledger row that satisfies this SQL condition.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="Write the page to this file. Default: report.html in the workspace.")
    ] = None,
    figures: Annotated[Path | None, Option(help="Also save each chart as an SVG file in this directory.")] = None,
    images: Annotated[bool, Option(help="Show the images on which student and teacher differ most.")] = True,
    force: ForceOption = False,
    ledgers: LedgersOption = None,
    home: HomeOption = None,
) -> None:
    """Write one self-contained HTML page with the curves and scores in the ledgers.

    Example: loopclip report --out report.html
    """
    from loopclip.evals.report import write_report

    report_path = write_report(
        runs=runs or (),
        bank=bank,
        where=where,
        out=out,
        figures=figures,
        images=images,
        force=force,
        ledgers=ledgers,
        home=home,
    )
    print(report_path)
