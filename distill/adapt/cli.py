"""The `adapt` commands: fewshot, unlearn, ground and locate."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from loopclip.bank.cli import declare_source_options, parse_source_arguments
from loopclip.distill.cli import parse_integers
from loopclip.distill.inference.cli import ModelArgument, ModelBankOption, parse_class_names
from loopclip.runtime.cli_options import (
    ForceOption,
    FormatOption,
    add_option_groups,
    declare_device_options,
    drop_none_values,
)
from loopclip.runtime.console import PrintFormat, print_rows

app = Typer(help="Adapt a student or a teacher to a task.", no_args_is_help=True)


def declare_adaptation_options(
    seeds: Annotated[
        list[str] | None,
        Option(
            "--seeds",
            "--seed",
            help="Adapt once for each of these seeds, as in 0,1,2. Default: 0, or 0 to 4 for unlearn without --forget.",
        ),
    ] = None,
    lr: Annotated[
        float | None,
        Option(
            help="Set the peak learning rate. "
            "Default: 2e-4 for fewshot, 1e-2 at width 768 for unlearn (DIET: 9e-4), 3e-3 for ground (HiVG: 2.5e-4)."
        ),
    ] = None,
    name: Annotated[
        str | None, Option(help="Name the adaptation. Default: derived from the model, data and settings.")
    ] = None,
    bank: ModelBankOption = None,
) -> None: ...


def declare_shot_options(
    data: Annotated[
        str | None, Option(metavar="SRC", help="Adapt on this labelled source. Default: the bank's images.")
    ] = None,
    test: Annotated[
        str | None, Option(metavar="SRC", help="Score on this source. Default: the test split of --data.")
    ] = None,
    shots: Annotated[int | None, Option(help="Train on this many images of each class. Default: 16.")] = None,
    steps: Annotated[
        int | None, Option(help="Train for this many steps. Default: 500 per shot for fewshot, 30 or more for unlearn.")
    ] = None,
) -> None: ...


def declare_grounding_options(
    data: Annotated[
        str, Option(help="Read annotations from REFER, TransVG's split files, Flickr30k Entities or a table of boxes.")
    ],
    method: Annotated[
        str | None,
        Option(
            help="Train a small head on frozen features (head), or the published method (hivg). "
            "Default: head, unless an option of HiVG is given."
        ),
    ] = None,
    epochs: Annotated[
        float | None,
        Option(help="Train for this many epochs. Default: 4 and at least 500 steps, or for HiVG 120 (45 on Flickr)."),
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="Use this many phrases in a step. Default: 128, or for HiVG 640 falling to 320.")
    ] = None,
    width: Annotated[
        int | None, Option(help="Set the width of the added layers, a multiple of 64. Default: 64, or 512 for HiVG.")
    ] = None,
    layers: Annotated[int | None, Option(help="Set the number of added layers. Default: 2, or 6 for HiVG.")] = None,
    micro_batch: Annotated[
        int | None, Option(help="Accumulate HiVG's gradients over micro-batches of at most this size. Default: 64.")
    ] = None,
    text_layers: Annotated[
        str | None,
        Option(
            help="Choose the text layers that HiVG's bridges read: last, two or all. "
            "Default: all for RefCOCOg, two for RefCOCO+ and ReferIt, else last."
        ),
    ] = None,
    augment: Annotated[
        bool | None, Option(help="Augment HiVG's training images with crops, scaling and colour jitter. Default: on.")
    ] = None,
    box_format: Annotated[
        str | None, Option(help="Read a table's single box column as xyxy or xywh. Such a table requires this option.")
    ] = None,
) -> None: ...


def _parse_adaptation_arguments(options: dict[str, Any]) -> dict[str, Any]:
    seeds = parse_integers(",".join(options["seeds"] or ()), "--seeds")
    return parse_source_arguments(options | {"seeds": seeds or None})


def _print_adaptation_rows(rows: list[dict[str, Any]], print_format: PrintFormat) -> None:
    from loopclip.ledgers.summary import summarize_adaptation_rows

    print_rows(summarize_adaptation_rows(rows) if print_format == PrintFormat.table else rows, print_format)


@app.command()
@add_option_groups(declare_shot_options, declare_adaptation_options, declare_source_options, declare_device_options)
def fewshot(
    model: ModelArgument,
    batch_size: Annotated[int | None, Option(help="Use this many images in a step. Default: 32.")] = None,
    print_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """Learn classes from a few images of each, with CLIP-LoRA.

    Example: loopclip adapt fewshot teacher --shots 4 --steps 100
    """
    from loopclip.distill.adapt.classification import adapt_fewshot

    rows = adapt_fewshot(model, batch_size=batch_size, **_parse_adaptation_arguments(options))
    _print_adaptation_rows(rows, print_format)


@app.command()
@add_option_groups(declare_shot_options, declare_adaptation_options, declare_source_options, declare_device_options)
def unlearn(
    model: ModelArgument,
    forget: Annotated[
        list[str] | None, Option(help="Forget these classes, as in cat,dog. Default: a random class for each seed.")
    ] = None,
    method: Annotated[
        str | None,
        Option(
            help="Use a margin loss that protects the other classes' images (margin), or the published method, "
            "which reads none of them (diet). Default: margin."
        ),
    ] = None,
    print_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """Make a model forget classes from a few of their images.

    Example: loopclip adapt unlearn teacher --shots 8 --seeds 0,1
    """
    from loopclip.distill.adapt.classification import adapt_unlearn

    arguments = _parse_adaptation_arguments(options | {"method": method})
    rows = adapt_unlearn(model, forget=parse_class_names(forget), **arguments)
    _print_adaptation_rows(rows, print_format)


@app.command()
@add_option_groups(
    declare_grounding_options,
    declare_adaptation_options,
    declare_source_options,
    declare_device_options,
    exclude=("label_column", "class_names", "prompts", "split_column"),
)
def ground(model: ModelArgument, print_format: FormatOption = PrintFormat.table, **options: Any) -> None:
    """Learn to find the box that a phrase describes.

    Example: loopclip adapt ground teacher --data boxes.csv --name boxes
    """
    from loopclip.distill.adapt.grounding import adapt_ground

    _print_adaptation_rows(adapt_ground(model, **_parse_adaptation_arguments(options)), print_format)


@app.command()
@add_option_groups(declare_device_options)
def locate(
    adaptation: Annotated[str, Argument(help="Use the result of `adapt ground` with this name or directory.")],
    image: Annotated[Path, Argument(help="Search this image file.")],
    phrase: Annotated[str, Argument(help="Find the object that this text describes.")],
    out: Annotated[Path | None, Option(help="Also draw the box on a copy of the image, as .png or .jpg.")] = None,
    force: ForceOption = False,
    bank: ModelBankOption = None,
    print_format: FormatOption = PrintFormat.table,
    **options: Any,
) -> None:
    """Print the box that a phrase describes in an image, in pixels.

    Example: loopclip adapt locate boxes photo.jpg "the dog" --out found.jpg
    """
    from loopclip.distill.adapt.grounding import locate

    box = locate(adaptation, image, phrase, out=out, force=force, bank=bank, **drop_none_values(options))
    print_rows([box], print_format)
