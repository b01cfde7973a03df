"""Recall and false positives of near-duplicate detection: python -m benchmarks.copies TRAINING SCORED"""

import io
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image

from loopclip.bank.deduplication import ImageSet, find_near_duplicates
from loopclip.bank.images import decode_image, read_image_bytes
from loopclip.bank.perceptual_hash import compute_perceptual_hash
from loopclip.bank.sources import Record, SourceOptions, open_splits
from loopclip.bank.thumbnails import make_thumbnail
from loopclip.runtime.console import print_rows

SCALES = (1 / 3, 1 / 2, 3 / 4, 1, 1, 2)
QUALITIES = (30, 50, 75, 90)
RESAMPLING_FILTERS = ("NEAREST", "BILINEAR", "BICUBIC", "LANCZOS")
MIN_SIDE = 24
COPIES_PER_IMAGE = 4
TILE_SIZE = 128
TILES_PER_ROW = 8


def make_near_duplicate(image: Image.Image, rng: random.Random) -> Image.Image:
    """Resize and recompress `image` at random."""
    scale = max(rng.choice(SCALES), MIN_SIDE / min(image.size))
    size = (round(image.width * scale), round(image.height * scale))
    resized = image.resize(size, Image.Resampling[rng.choice(RESAMPLING_FILTERS)])
    buffer = io.BytesIO()
    resized.save(buffer, rng.choice(["JPEG", "WEBP"]), quality=rng.choice(QUALITIES))
    return decode_image(buffer.getvalue())


def read_records(data: str) -> list[Record]:
    return [record for source in open_splits(data, SourceOptions()).values() for record in source.iterate_records()]


def iterate_images(records: list[Record]) -> Iterator[Image.Image]:
    return (decode_image(read_image_bytes(record.image)) for record in records)


def build_image_set(images: Iterable[Image.Image]) -> ImageSet:
    fingerprints = [(compute_perceptual_hash(image), make_thumbnail(image)) for image in images]
    hashes, thumbnails = zip(*fingerprints, strict=True)
    return ImageSet(len(hashes), np.array(hashes).__getitem__, np.array(thumbnails).__getitem__)


def draw_contact_sheet(records: list[Record]) -> Image.Image:
    sheet = Image.new("RGB", (TILES_PER_ROW * TILE_SIZE, TILE_SIZE * (len(records) // TILES_PER_ROW + 1)))
    for index, image in enumerate(iterate_images(records)):
        row, column = divmod(index, TILES_PER_ROW)
        sheet.paste(image.resize((TILE_SIZE, TILE_SIZE)), (column * TILE_SIZE, row * TILE_SIZE))
    return sheet


def main(
    training: str,
    scored: str,
    sheet: Annotated[
        Path | None, typer.Option(help="Draw each excluded image beside its original in this file.")
    ] = None,
) -> None:
    """Count the synthetic near duplicates of SCORED that are detected, and the images of TRAINING that are excluded."""
    training_records = read_records(training)
    eval_records = read_records(scored)
    rng = random.Random(0)
    eval_images = build_image_set(iterate_images(eval_records))
    duplicates = build_image_set(
        make_near_duplicate(image, rng) for image in iterate_images(eval_records) for _ in range(COPIES_PER_IMAGE)
    )
    training_images = build_image_set(iterate_images(training_records))
    training_to_eval = dict(find_near_duplicates(training_images, eval_images).tolist())
    row = {
        "planted": duplicates.image_count,
        "caught": len(np.unique(find_near_duplicates(duplicates, eval_images)[:, 0])) / duplicates.image_count,
        "training": len(training_records),
        "excluded": len(training_to_eval),
    }
    print_rows([row])
    if sheet:
        pairs = [(training_records[index], eval_records[eval_index]) for index, eval_index in training_to_eval.items()]
        draw_contact_sheet([record for pair in pairs for record in pair]).save(sheet)


if __name__ == "__main__":
    typer.run(main)
