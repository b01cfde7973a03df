"""The `compare` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from loopclip.bank.cli import declare_source_options, parse_source_arguments
from loopclip.runtime.cli_options import ForceOption, FormatOption, add_option_groups, declare_device_options
from loopclip.runtime.console import PrintFormat, print_rows
from loopclip.runtime.errors import UserError


@add_option_groups(declare_source_options, declare_device_options, exclude=("class_names", "prompts"))
def compare(
    model: Annotated[str, Argument(help="Name a run, an adaptation or an export's directory.")],
    index: Annotated[
        Path, Option(help="Search this Parquet file, or directory of them, of the teacher's image embeddings.")
    ],
    data: Annotated[
        str | None,
        Option(metavar="SRC", help="Read the index's images, or some of them, here. Default: the run's hold-out."),
    ] = None,
    queries: Annotated[Path | None, Option(metavar="FILE", help="Search for each line of this file.")] = None,
    k: Annotated[str, Option("--k", help="Compare these numbers of first results.")] = "1,10",
    teacher: Annotated[
        str | None, Option(help="Name the teacher of an export whose run is not in the workspace.")
    ] = None,
    embedding_column: Annotated[
        str | None, Option(help="Read the embeddings from this column of the index. Default: detected.")
    ] = None,
    key_column: Annotated[
        str | None, Option(help="Match images to this column of the index. Default: detected.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="Write the page of worst queries here. Default: compare.html in the workspace.")
    ] = None,
    force: ForceOption = False,
    bank: Annotated[str | None, Option(help="Find the run's bank at this name or directory, if it moved.")] = None,
    print_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """Print how many of the teacher's search results a student keeps on your index, and show the worst queries.

    Example: loopclip compare my-run --index index.parquet --data photos/ --queries queries.txt
    """
    try:
        k_values = [int(count) for count in k.split(",")]
    except ValueError:
        raise UserError(f"--k is {k!r}. Give counts with commas between them, as in --k 1,10.") from None

    from loopclip.distill.inference.compare import compare

    rows = compare(
        model,
        index=index,
        data=data,
        queries=queries,
        k=k_values,
        teacher=teacher,
        embedding_column=embedding_column,
        key_column=key_column,
        out=out,
        force=force,
        bank=bank,
        **parse_source_arguments(options),
    )
    print_rows(rows, print_format)
