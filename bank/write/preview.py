"""The command `bank build --dry-run`: how the sources are parsed, and the disk estimate. It loads no teacher."""

import shutil
from collections.abc import Sequence
from itertools import islice
from typing import Any

from rich.filesize import decimal

from loopclip.bank.images import (
    DOWNSCALE_TARGET_RATIO,
    DOWNSCALE_THRESHOLD_RATIO,
    UnreadableImageError,
    decode_image,
    downscale_and_encode,
    read_image_bytes,
)
from loopclip.bank.sources import Record, Source, SourceOptions
from loopclip.bank.sources.records import ScanContext
from loopclip.bank.store.manifest import TRAIN
from loopclip.bank.view_defaults import DEFAULT_LAYER_VIEW_COUNT, get_default_view_count
from loopclip.bank.write.inputs import (
    DEFAULT_DATA,
    BankInput,
    EvalSpecs,
    SourceSpecs,
    check_limit,
    check_view_count,
    scan_inputs,
)
from loopclip.bank.write.stored_features import FeatureSizeEstimator, format_layers_option, parse_layers, parse_tokens
from loopclip.runtime.console import PrintFormat, format_cell, print_rows

DISPLAYED_ROW_COUNT = 3
MEASURED_IMAGE_COUNT = 16
MAX_CAPTION_LENGTH = 60

# The estimate assumes this teacher, since the real one's dimensions are known only after it is loaded.
ASSUMED_TEACHER = "a ViT-B/16 teacher"
ASSUMED_EMBED_DIM = 512
ASSUMED_WIDTH = 768
ASSUMED_DEPTH = 12
ASSUMED_PATCHES_PER_SIDE = 14
ASSUMED_IMAGE_SIZE = 224
ASSUMED_TEACHER_BYTES = 600_000_000

Preview = dict[str, Any]


def preview_bank(
    *,
    data: SourceSpecs = (),
    evals: EvalSpecs | None = None,
    views: int | None = None,
    layers: str | Sequence[int] | None = None,
    tokens: str = "cls",
    limit: int | None = None,
    options: SourceOptions | None = None,
    device: str = "auto",
) -> Preview:
    """Return the `sources` that `build_bank` would store, what it would leave `unused`, and its `disk_bytes`.

    The keywords are those of `build_bank`. A large source is sampled, and its counts are marked `estimated`.
    """
    check_limit(limit)
    if views is not None:
        check_view_count(views)
    layer_indices = parse_layers(format_layers_option(layers), ASSUMED_DEPTH)
    grid_side = parse_tokens(tokens, layer_indices, ASSUMED_PATCHES_PER_SIDE)
    scan_context = ScanContext.from_options(options or SourceOptions(), is_preview=True)
    inputs = scan_inputs(data or DEFAULT_DATA, evals or {}, scan_context, lambda bank_input: bank_input)
    if views is None:
        image_count = sum(_count_images(bank_input, limit) for bank_input in inputs if bank_input.split == TRAIN)
        views = get_default_view_count(_get_device_type(device), image_count)
    estimator = FeatureSizeEstimator(
        embed_dim=ASSUMED_EMBED_DIM,
        width=ASSUMED_WIDTH,
        layer_count=len(layer_indices),
        grid_side=grid_side,
        layer_view_count=DEFAULT_LAYER_VIEW_COUNT if layers is None else views,
    )
    sources = [_describe_input(bank_input, limit, views, estimator) for bank_input in inputs]
    return {
        "sources": sources,
        "views": views,
        "unused": scan_context.unused_messages,
        "disk_bytes": ASSUMED_TEACHER_BYTES + sum(source["disk_bytes"] for source in sources),
        "assumes": ASSUMED_TEACHER,
    }


def print_preview(preview: Preview, output_format: PrintFormat = PrintFormat.table) -> None:
    """Print the result of `preview_bank` in `output_format`."""
    sources = preview["sources"]
    if output_format != PrintFormat.table:
        print_rows([preview] if output_format == PrintFormat.json else sources, output_format)
        return
    print_rows([_build_summary_row(source) for source in sources])
    print()
    print_rows([row for source in sources for row in source["rows"]])
    print()
    for classes in dict.fromkeys(format_cell(source["classes"]) for source in sources if source["classes"]):
        print(f"Classes: {classes}")
    for message in preview["unused"]:
        print(f"Unused: {format_cell(message)}")
    print(f"Views of each training image: {preview['views']}")
    print(
        f"The bank would need about {decimal(preview['disk_bytes'])} of disk with {preview['assumes']}, whose copy "
        f"takes {decimal(ASSUMED_TEACHER_BYTES)} of that. Nothing was written."
    )


def _build_summary_row(source: Preview) -> Preview:
    row = {"source": source["source"], "split": source["split"]}
    for column in ("images", "captions", "without_caption", "labelled"):
        row[column] = f"about {source[column]:,}" if source["estimated"] and source[column] else source[column]
    return row | {"classes": len(source["classes"]), "disk": decimal(source["disk_bytes"])}


def _get_device_type(device: str) -> str:
    """Return "cuda" if a build with `device` would run on it. Only a machine with a GPU driver imports torch."""
    if device != "auto":
        return device.partition(":")[0]
    if not (shutil.which("nvidia-smi") or shutil.which("rocm-smi")):
        return "cpu"
    import torch

    return "cuda" if torch.cuda.device_count() else "cpu"


def _count_images(bank_input: BankInput, limit: int | None) -> int:
    image_count = round(bank_input.source.image_count * bank_input.source.sampling_factor)
    return min(image_count, limit) if limit and bank_input.split == TRAIN else image_count


def _describe_input(
    bank_input: BankInput, limit: int | None, view_count: int, estimator: FeatureSizeEstimator
) -> Preview:
    source = bank_input.source
    is_training = bank_input.split == TRAIN
    image_count = _count_images(bank_input, limit)
    scale = image_count / source.image_count
    records = _sample_records(source)
    sizes = [_measure_stored_bytes(record, is_training) for record in records]
    readable_sizes = [size for size in sizes if isinstance(size, int)]
    caption_lengths = [len(caption) for record in records for caption in record.captions]
    caption_bytes = estimator.estimate_text_bytes(sum(caption_lengths) / max(len(caption_lengths), 1))
    feature_bytes = estimator.estimate_view_bytes(range(view_count if is_training else 1))
    image_bytes = sum(readable_sizes) / max(len(readable_sizes), 1) + feature_bytes
    uncaptioned_count = source.image_count - source.captioned_image_count if source.caption_count else 0
    rows = [_build_record_row(source, record, size) for record, size in zip(records, sizes, strict=True)]
    return {
        "source": source.name,
        "split": bank_input.split,
        "estimated": source.sampling_factor != 1 or scale != 1,
        "images": image_count,
        "captions": round(source.caption_count * scale),
        "without_caption": round(uncaptioned_count * scale),
        "labelled": round(source.labeled_image_count * scale),
        "classes": list(source.classes),
        "columns": list(source.columns),
        "rows": rows[:: -(-len(rows) // DISPLAYED_ROW_COUNT)],
        "disk_bytes": round(image_count * image_bytes + source.caption_count * scale * caption_bytes),
    }


def _sample_records(source: Source) -> list[Record]:
    """Return evenly spaced records of `source`, or the first ones if it has shards, which are read sequentially."""
    step = 1 if source.shard_paths else -(-source.image_count // MEASURED_IMAGE_COUNT)
    return list(islice(source.iterate_records(), 0, step * MEASURED_IMAGE_COUNT, step))


def _build_record_row(source: Source, record: Record, size: int | UnreadableImageError) -> Preview:
    caption = record.captions[0] if record.captions else None
    return {
        "key": f"{source.name}/{record.key}",
        "image": "readable" if isinstance(size, int) else str(size),
        "label": None if record.label is None else source.classes[record.label],
        "caption": f"{caption[:MAX_CAPTION_LENGTH]}…" if caption and len(caption) > MAX_CAPTION_LENGTH else caption,
    }


def _measure_stored_bytes(record: Record, is_training: bool) -> int | UnreadableImageError:
    try:
        encoded_image = read_image_bytes(record.image)
        image = decode_image(encoded_image)
    except UnreadableImageError as error:
        return error
    if is_training and min(image.size) > DOWNSCALE_THRESHOLD_RATIO * ASSUMED_IMAGE_SIZE:
        return len(downscale_and_encode(image, DOWNSCALE_TARGET_RATIO * ASSUMED_IMAGE_SIZE))
    return len(encoded_image)
