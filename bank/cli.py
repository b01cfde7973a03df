"""The `bank` commands. Each imports its implementation when it runs, so that reading a bank never loads torch."""

from pathlib import Path
from typing import Annotated, Any

from rich.filesize import decimal as format_byte_count
from typer import Argument, Exit, Option, Typer

from loopclip.runtime.cli_options import (
    BankOption,
    FormatOption,
    HomeOption,
    add_option_groups,
    declare_device_options,
    declare_distributed_options,
    drop_none_values,
    pop_group_options,
)
from loopclip.runtime.console import PrintFormat, log_info, print_rows
from loopclip.runtime.errors import UserError

app = Typer(help="Stage one: store a teacher's features of your images, and inspect them.", no_args_is_help=True)

TEACHER_CHOICES = (
    "siglip, dfn2b, laion2b, openai, vit-minilm, an open_clip ARCH/TAG, hf-hub:REPO, local-dir:FOLDER, "
    "timm:NAME or hf:NAME"
)
TEACHER_HELP = f"The teacher is {TEACHER_CHOICES}. There is no default."
WeightsOption = Annotated[
    Path | None,
    Option(
        metavar="FILE", help="Load this checkpoint into the --teacher architecture. Default: its published weights."
    ),
]
SOURCE_PANEL = "Reading sources"


def declare_source_options(
    images: Annotated[
        str | None,
        Option(
            help="Resolve a table's image paths against this directory. Default: detected.",
            rich_help_panel=SOURCE_PANEL,
        ),
    ] = None,
    image_column: Annotated[
        str | None,
        Option(help="Read images from this column. Default: detected by name.", rich_help_panel=SOURCE_PANEL),
    ] = None,
    caption_column: Annotated[
        str | None,
        Option(help="Read captions from this column. Default: detected by name.", rich_help_panel=SOURCE_PANEL),
    ] = None,
    label_column: Annotated[
        str | None,
        Option(help="Read labels from this column. Default: detected by name.", rich_help_panel=SOURCE_PANEL),
    ] = None,
    split_column: Annotated[
        str | None,
        Option(
            help="Read splits from this column, or give none to train on every row. Default: detected by name.",
            rich_help_panel=SOURCE_PANEL,
        ),
    ] = None,
    class_names: Annotated[
        Path | None,
        Option(
            help="Read class names from this file, one per line. Default: the source's own.",
            rich_help_panel=SOURCE_PANEL,
        ),
    ] = None,
    prompts: Annotated[
        Path | None,
        Option(
            help="Read prompt templates from this file, one per line, with {c} for the class. Default: built in.",
            rich_help_panel=SOURCE_PANEL,
        ),
    ] = None,
) -> None: ...


def declare_data_options(
    data: Annotated[
        list[str] | None,
        Option(
            metavar="SRC",
            help="Read training images from a directory, table, Parquet file, shards or dataset name. Repeatable.",
        ),
    ] = None,
    evals: Annotated[
        list[str] | None,
        Option("--eval", metavar="NAME=SRC", help="Store SRC as the evaluation set NAME. Repeatable. Default: none."),
    ] = None,
    limit: Annotated[
        int | None, Option(help="Sample at most this many images from each training source. Default: all.")
    ] = None,
) -> None: ...


def declare_texts_option(
    texts: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Read training texts from this file, one per line. Repeatable. Default: none."),
    ] = None,
) -> None: ...


def declare_build_options(
    teacher: Annotated[str, Option(help=TEACHER_HELP)],
    weights: WeightsOption = None,
    views: Annotated[
        int | None,
        Option(help="Store this many views (augmented crops) of each training image. Default: 1, or up to 64 on CUDA."),
    ] = None,
    layers: Annotated[
        str | None,
        Option(
            help="Store the outputs of these teacher blocks: all, none, or indices from 0 such as 3,7,11. "
            "Default: all, for the first 2 views only."
        ),
    ] = None,
    tokens: Annotated[
        str | None,
        Option(help="Store these tokens of each block: cls, grid:N (also an N x N patch grid) or all. Default: cls."),
    ] = None,
    group_by: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="Hold out whole groups of images that share a value of this column. Default: single images.",
        ),
    ] = None,
) -> None: ...


def declare_job_options(
    job: Annotated[
        str | None,
        Option(
            metavar="I/N",
            help="Run as job I, from 0, of N independent jobs that build one bank. Default: a single job.",
        ),
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="Run the teacher on batches of this many images. Default: 8 on a CPU, else 256.")
    ] = None,
) -> None: ...


def parse_source_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Convert the command-line `options` that were given to keyword arguments of the Python API."""
    from loopclip.bank.sources import SourceOptions

    arguments = drop_none_values(options)
    arguments["options"] = SourceOptions(**pop_group_options(arguments, declare_source_options))
    if "evals" in arguments:
        pairs = [text.partition("=") for text in arguments["evals"]]
        # A name such as cifar10 is its own source.
        arguments["evals"] = {name: source or name for name, _, source in pairs}
        if len(arguments["evals"]) < len(pairs) or any(not source and Path(name).exists() for name, _, source in pairs):
            raise UserError("Give each evaluation set a name of its own, as in --eval val=photos/val.")
    return arguments


def print_bank_info(summary: dict[str, Any], output_format: PrintFormat = PrintFormat.table) -> None:
    """Print `summary` from `describe_bank`: with readable counts and sizes in a table, else with raw values."""
    if output_format != PrintFormat.table:
        print_rows([summary], output_format)
        return
    fields = {name: f"{value:,}" if isinstance(value, int) else value for name, value in summary.items()}
    fields["splits"] = ", ".join(f"{split} {image_count:,}" for split, image_count in summary["splits"].items())
    fields["bytes"] = format_byte_count(summary["bytes"])
    print_rows([{"field": name, "value": value} for name, value in fields.items()], output_format)


@app.command()
@add_option_groups(
    declare_build_options,
    declare_data_options,
    declare_texts_option,
    declare_source_options,
    declare_job_options,
    declare_device_options,
    declare_distributed_options,
)
def build(
    teacher: Annotated[str | None, Option(help=TEACHER_HELP)] = None,
    name: Annotated[
        str | None, Option(help="Give the bank this name. Default: derived from the teacher, data and settings.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only show what the sources hold. This needs no teacher.")
    ] = False,
    output_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """Run a teacher once over images, captions and texts. With no --data or --texts, it uses imagenette.

    Example: loopclip bank build --teacher siglip --data imagenette --limit 1000
    """
    if dry_run:
        from loopclip.bank.write.preview import preview_bank, print_preview

        if options["texts"]:
            raise UserError("--dry-run shows sources of images. Leave out --texts, of which each line is one text.")
        preview_keys = ("data", "evals", "views", "layers", "tokens", "limit", "options", "device")
        arguments = {key: value for key, value in parse_source_arguments(options).items() if key in preview_keys}
        print_preview(preview_bank(**arguments), output_format)
        return
    if teacher is None:
        raise UserError(f"--teacher is missing. Give {TEACHER_CHOICES}.")
    from loopclip.bank.query import describe_bank
    from loopclip.bank.write.build import build_bank

    new_bank = build_bank(teacher=teacher, name=name, **parse_source_arguments(options))
    if new_bank:
        print_bank_info(describe_bank(new_bank), output_format)


@app.command()
@add_option_groups(
    declare_data_options,
    declare_texts_option,
    declare_source_options,
    declare_job_options,
    declare_device_options,
    declare_distributed_options,
)
def add(
    bank: BankOption = None,
    views: Annotated[
        int | None, Option(help="Raise the number of views of each training image to this total. Default: unchanged.")
    ] = None,
    replace: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Replace the bank's source NAME by the one given source. Default: the source at the same path.",
        ),
    ] = None,
    output_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """Add or update sources and evaluation sets, or add views or texts, as a new revision.

    Example: loopclip bank add --data cifar10 --limit 1000
    """
    from loopclip.bank.query import describe_bank
    from loopclip.bank.write.build import add_to_bank

    updated_bank = add_to_bank(bank=bank, views=views, replace=replace, **parse_source_arguments(options))
    if updated_bank:
        print_bank_info(describe_bank(updated_bank), output_format)


@app.command()
def revert(
    revision: Annotated[
        int | None, Argument(help="Restore this revision, from 1. Default: the one before the last change.")
    ] = None,
    bank: BankOption = None,
    output_format: FormatOption = PrintFormat.table,
    home: HomeOption = None,
) -> None:
    """Restore the contents of an earlier revision, as a new revision. Nothing is deleted.

    Example: loopclip bank revert 1
    """
    from loopclip.bank.query import describe_bank
    from loopclip.bank.write.build import revert_bank

    print_bank_info(describe_bank(revert_bank(revision, bank=bank, home=home)), output_format)


@app.command("import")
@add_option_groups(declare_data_options, declare_source_options, declare_device_options)
def import_(
    features: Annotated[
        Path, Argument(help="Read a Parquet file of image_id and features, a .npy file, or a clip-retrieval directory.")
    ],
    ids: Annotated[
        Path | None, Option(metavar="FILE", help="Read the ID of each row of a .npy file from this file, one per line.")
    ] = None,
    teacher: Annotated[
        str | None, Option(help="Check the features against this model, which computed them. Default: no check.")
    ] = None,
    weights: WeightsOption = None,
    name: Annotated[
        str | None, Option(help="Give the bank this name. Default: derived from the features, data and settings.")
    ] = None,
    output_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """Make a bank of features computed elsewhere, joined to the images of --data by ID.

    Example: loopclip bank import features.npy --ids ids.txt --data photos/
    """
    from loopclip.bank.query import describe_bank
    from loopclip.bank.write.feature_import import import_bank

    imported = import_bank(
        features, ids=ids, teacher=teacher, weights=weights, name=name, **parse_source_arguments(options)
    )
    print_bank_info(describe_bank(imported), output_format)


@app.command()
def consensus(
    banks: Annotated[list[str], Argument(help="Align these banks of the same images. The first is the reference.")],
    name: Annotated[
        str | None, Option(help="Give the new bank this name. Default: the reference's name followed by -consensus.")
    ] = None,
    output_format: FormatOption = PrintFormat.table,
    home: HomeOption = None,
) -> None:
    """Align several teachers' banks and store their mean as targets for --arm consensus.

    Example: loopclip bank consensus clip-bank dino-bank --name agreed
    """
    from loopclip.bank.query import describe_bank
    from loopclip.bank.write.consensus import consensus_bank

    print_bank_info(describe_bank(consensus_bank(banks, name=name, home=home)), output_format)


@app.command()
def info(bank: BankOption = None, output_format: FormatOption = PrintFormat.table, home: HomeOption = None) -> None:
    """Show what a bank holds.

    Example: loopclip bank info --format json
    """
    from loopclip.bank.query import bank_info

    print_bank_info(bank_info(bank=bank, home=home), output_format)


@app.command()
def verify(bank: BankOption = None, output_format: FormatOption = PrintFormat.table, home: HomeOption = None) -> None:
    """Check every file against its checksum, and list the corrupt ones.

    Example: loopclip bank verify
    """
    from loopclip.bank.query import verify_bank
    from loopclip.bank.store.manifest import REPAIR_HINT

    corrupt_files = verify_bank(bank=bank, home=home)
    if corrupt_files or output_format == PrintFormat.json:
        print_rows(corrupt_files, output_format)
    if corrupt_files:
        log_info(f"The bank is corrupt. {REPAIR_HINT}")
        raise Exit(1)


@app.command()
def sql(
    query: Annotated[str, Argument(help="Run this SELECT statement, in DuckDB's dialect.")],
    bank: BankOption = None,
    output_format: FormatOption = PrintFormat.table,
    home: HomeOption = None,
) -> None:
    """Query samples, captions, views, skipped, excluded, image_embeddings, caption_embeddings and texts.

    Example: loopclip bank sql "SELECT split, count(*) FROM samples GROUP BY ALL"
    """
    from loopclip.bank.query import bank_sql

    print_rows(bank_sql(query, bank=bank, home=home), output_format)
