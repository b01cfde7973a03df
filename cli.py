"""The `loopclip` command."""

import gc
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

from rich.filesize import decimal
from typer import Argument, Exit, Option, Typer

from loopclip.bank import cli as bank_cli
from loopclip.distill import cli as distill_cli
from loopclip.distill.adapt import cli as adapt_cli
from loopclip.distill.inference import cli as inference_cli
from loopclip.distill.inference.compare_cli import compare
from loopclip.evals.cli import report
from loopclip.ledgers import cli as ledger_cli
from loopclip.runtime.cli_options import (
    FormatOption,
    HomeOption,
    add_option_groups,
    declare_device_options,
    drop_none_values,
)
from loopclip.runtime.console import PrintFormat, log_info, print_rows
from loopclip.runtime.errors import UserError, is_host_memory_error, is_integer_overflow_error
from loopclip.runtime.parallel import retain_freed_memory

# At Python's default of 700, garbage collection takes a quarter of the time of importing torch and open_clip.
GC_ALLOCATION_THRESHOLD = 100_000

app = Typer(
    help="Distil a CLIP model into a small recursive one: run `bank build` once, then `distill` for each student.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def print_version(is_requested: bool) -> None:
    """Print the version and exit, if `is_requested`."""
    if not is_requested:
        return
    project_path = Path(__file__).with_name("pyproject.toml")  # exists in a checkout, which need not be installed
    if project_path.exists():
        version = tomllib.loads(project_path.read_text(encoding="utf-8"))["project"]["version"]
    else:
        version = metadata.version("loopclip")
    print(f"loopclip {version}")
    raise Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool, Option("--version", callback=print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None: ...


@app.command()
@add_option_groups(declare_device_options)
def demo(**options: Any) -> None:
    """Train a teacher and two students on synthetic scenes, with no download.

    Example: loopclip demo
    """
    from loopclip.distill.demo import CLOSING_MESSAGE, demo

    print_rows(demo(**drop_none_values(options)))
    log_info(CLOSING_MESSAGE)


@app.command()
@add_option_groups(
    bank_cli.declare_build_options,
    bank_cli.declare_data_options,
    bank_cli.declare_texts_option,
    bank_cli.declare_source_options,
    *distill_cli.DISTILL_OPTIONS,
)
def run(
    name: Annotated[
        str | None, Option(help="Give the run this name. The default is derived from its settings.")
    ] = None,
    output_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """Build a bank, distil a student and write the report.

    Example: loopclip run --teacher siglip --data photos
    """
    from loopclip import run

    distill_cli.print_run_result(run(name=name, **bank_cli.parse_source_arguments(options)), output_format)


@app.command("list")
def list_workspace(output_format: FormatOption = PrintFormat.table, home: HomeOption = None) -> None:
    """Show the banks, runs and adaptations, with their status, progress, score and disk use.

    Example: loopclip list --format json
    """
    from loopclip import list_workspace

    rows = list_workspace(home=home)
    if output_format == PrintFormat.table:
        for row in rows:
            row["disk"] = decimal(row.pop("bytes"))
    print_rows(rows, output_format)


@app.command()
def remove(
    name: Annotated[str, Argument(help="Delete the bank, run or adaptation that `list` shows with this name.")],
    kind: Annotated[
        str | None, Option(help="Choose bank or run, if both have this name. By default the name decides.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Delete it even if a run or an adaptation depends on it.")] = False,
    home: HomeOption = None,
) -> None:
    """Delete a bank, a run or an adaptation, unless others depend on it. Its ledger is not deleted.

    Example: loopclip remove my-run
    """
    from loopclip import remove

    removed = remove(name, force=force, home=home, **drop_none_values({"kind": kind}))
    print(f"Removed the {removed['kind']} {removed['name']}, which freed {decimal(removed['bytes_freed'])}.")


app.add_typer(bank_cli.app, name="bank")
app.add_typer(distill_cli.app)
app.add_typer(inference_cli.app)
app.command()(compare)
app.add_typer(adapt_cli.app, name="adapt")
app.add_typer(ledger_cli.app, name="ledger")
app.command()(report)


def main() -> None:
    """Run the CLI, and print an error that the user can fix as one message with no traceback."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    retain_freed_memory()
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    try:
        app(prog_name="loopclip" if Path(sys.argv[0]).suffix != ".py" else None)
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:  # a full disk, or a path that cannot be written
        sys.exit(f"Error: {error}. Fix that and repeat the command: it continues where it stopped.")
    except Exception as error:
        if is_host_memory_error(error):
            sys.exit("Error: This machine ran out of memory. Lower --batch-size or --workers, or process less data.")
        if is_integer_overflow_error(error):
            sys.exit("Error: A number in this command is too large. Give a smaller one.")
        raise
    finally:
        gc.freeze()  # or the interpreter would traverse every module's objects again as it exits


if __name__ == "__main__":
    main()
