"""The commands that use a trained model: export, embed, classify, score and bank search."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from loopclip.bank.cli import app as bank_app
from loopclip.bank.cli import declare_source_options, parse_source_arguments
from loopclip.runtime.cli_options import (
    BankOption,
    ForceOption,
    FormatOption,
    HomeOption,
    add_option_groups,
    declare_device_options,
    declare_distributed_options,
    drop_none_values,
)
from loopclip.runtime.console import PrintFormat, print_rows

app = Typer()

ModelArgument = Annotated[
    str, Argument(help="Name a run, an adaptation or a teacher. `teacher` means the bank's own teacher.")
]
ModelOrExportArgument = Annotated[
    str,
    Argument(help="Name a run, an adaptation, an export's directory or a teacher. `teacher` means the bank's own."),
]
ModelBankOption = Annotated[
    str | None, Option(help="Use the bank with this name or directory. Default: a run's own bank, else the newest.")
]
IMAGES_HELP = "Read this image file, directory of images or other source."


def parse_class_names(values: list[str] | None) -> list[str]:
    """Split a single value at its commas. Of several `values`, each is one name and may contain commas."""
    names = values[0].split(",") if values and len(values) == 1 else values or []
    return [name.strip() for name in names if name.strip()]


@app.command()
def export(
    run: Annotated[str, Argument(help="Export this run, or this adaptation of a run.")],
    out: Annotated[Path, Option(help="Write to this directory, which must be new, empty or an earlier export.")],
    format: Annotated[
        str,
        Option(
            help="Choose the format: safetensors, open_clip, transformers, onnx, "
            "hub_onnx (for transformers.js and fastembed) or immich."
        ),
    ] = "safetensors",
    towers: Annotated[str, Option(help="Choose the towers to export: both, vision or text.")] = "both",
    text_run: Annotated[
        str | None, Option(metavar="RUN", help="Take the text tower from this run, which has the same teacher.")
    ] = None,
    int8: Annotated[
        bool, Option("--int8", help="Quantize an ONNX export to a quarter of the size. It runs faster on a CPU.")
    ] = False,
    fp16: Annotated[bool, Option("--fp16", help="Store the weights at half the size, for a GPU.")] = False,
    queries: Annotated[
        Path | None,
        Option(metavar="FILE", help="Measure the cost of --int8 or --fp16 on these search texts, one per line."),
    ] = None,
    force: ForceOption = False,
    bank: ModelBankOption = None,
    home: HomeOption = None,
) -> None:
    """Write a student as files that load without loopclip, and verify them against it.

    Example: loopclip export my-run --format onnx --out my-run-onnx
    """
    from loopclip.distill.export.export import export

    output_directory = export(
        run,
        out=out,
        format=format,
        towers=towers,
        text_run=text_run,
        int8=int8,
        fp16=fp16,
        queries=queries,
        force=force,
        bank=bank,
        home=home,
    )
    print(output_directory)


def declare_ingestion_options(
    append: Annotated[
        bool, Option("--append", help="Keep the rows of --out, and embed only the images that are new or changed.")
    ] = False,
    prune: Annotated[
        bool, Option("--prune", help="With --append, delete the rows that SRC gave earlier and no longer has.")
    ] = False,
    id_column: Annotated[
        str | None,
        Option(help="Carry this column of SRC into the output, or none. The default is one named like id or sku."),
    ] = None,
    job: Annotated[
        str | None,
        Option(
            metavar="I/N",
            help="Run as job I, from 0, of N independent jobs that write one file. The default is a single job.",
        ),
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="Run the model on batches of this many images. The default is 32 on a CPU, else 256.")
    ] = None,
) -> None: ...


@app.command()
@add_option_groups(
    declare_ingestion_options,
    declare_source_options,
    declare_device_options,
    declare_distributed_options,
    exclude=("class_names", "prompts"),
)
def embed(
    model: ModelOrExportArgument,
    data: Annotated[str | None, Argument(metavar="[SRC]", help=IMAGES_HELP)] = None,
    text: Annotated[
        list[str] | None, Option(help="Embed this text instead of images. Repeat the option for more texts.")
    ] = None,
    texts: Annotated[
        Path | None, Option(metavar="FILE", help="Embed each line of this file instead of images.")
    ] = None,
    out: Annotated[Path, Option(help="Write the embeddings to this Parquet file.")] = Path("embeddings.parquet"),
    force: ForceOption = False,
    bank: ModelBankOption = None,
    **options: Any,
) -> None:
    """Write the embedding of every image, or of every text. Repeat an interrupted command to continue it.

    Example: loopclip embed my-run photos/ --out photos.parquet --append
    """
    from loopclip.distill.inference.embed import embed

    arguments = parse_source_arguments(options)
    output_path = embed(model, data, text=text or (), texts=texts, out=out, force=force, bank=bank, **arguments)
    if output_path:
        print(output_path)


@app.command()
@add_option_groups(declare_source_options, declare_device_options)
def classify(
    model: ModelOrExportArgument,
    data: Annotated[str, Argument(metavar="SRC", help=IMAGES_HELP)],
    classes: Annotated[
        list[str] | None, Option(help="Choose among these classes, as in cat,dog. Default: the source's classes.")
    ] = None,
    bank: ModelBankOption = None,
    print_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """Print the zero-shot class of every image.

    Example: loopclip classify my-run photos/ --classes cat,dog
    """
    from loopclip.distill.inference.predict import classify

    rows = classify(model, data, classes=parse_class_names(classes), bank=bank, **parse_source_arguments(options))
    print_rows(rows, print_format)


@app.command()
@add_option_groups(declare_source_options, declare_device_options)
def score(
    model: ModelArgument,
    data: Annotated[str, Argument(metavar="SRC", help="Score on this source, which needs labels or captions.")],
    bank: ModelBankOption = None,
    print_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """Print one model's zero-shot and retrieval scores, without running a teacher or writing a ledger.

    Example: loopclip score my-run captions.csv
    """
    from loopclip.distill.inference.predict import score

    print_rows([score(model, data, bank=bank, **parse_source_arguments(options))], print_format)


@bank_app.command()  # declared here because `bank` may not import the code that loads a student
@add_option_groups(declare_device_options)
def search(
    query: Annotated[str, Argument(metavar="TEXT_OR_IMAGE", help="Search for this text, or for this image file.")],
    model: Annotated[
        str, Option(help="Embed the query with this run, adaptation or export. `teacher` means the bank's own.")
    ] = "teacher",
    top: Annotated[int, Option(help="List this many images.")] = 10,
    bank: BankOption = None,
    output_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """List the stored images nearest to a text or an image file.

    Example: loopclip bank search "a dog on a beach" --top 5 --model my-run
    """
    from loopclip.distill.inference.search import search_bank

    print_rows(search_bank(query, model=model, top=top, bank=bank, **drop_none_values(options)), output_format)
