"""Synthetic sources, and helpers that query a bank and count its teacher's inputs."""

import io

import numpy as np
from PIL import Image

import loopclip
from loopclip.bank.teachers.encoder import TeacherEncoder
from loopclip.bank.write.extractor import Extractor

DEVICE_OPTIONS = {"device": "cpu", "precision": "fp32"}


def encode_image(seed):
    buffer = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    Image.fromarray(pixels).resize((40, 40)).save(buffer, "PNG")
    return buffer.getvalue()


def write_images(directory, seeds, first_index=0):
    directory.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds, first_index):
        (directory / f"{index:03}.png").write_bytes(encode_image(seed))
    return directory


def write_caption_table(directory):
    path = directory / "table.csv"
    lines = [f"{image.name},photo {image.stem}\n" for image in sorted(directory.glob("*.png"))]
    path.write_text("image,caption\n" + "".join(lines))
    return path


def add_to_bank(bank, **options):
    return loopclip.add_to_bank(bank=bank, **DEVICE_OPTIONS | options)


def select_values(bank, query):
    return [next(iter(row.values())) for row in loopclip.bank_sql(query, bank=bank)]


def count_samples(bank):
    return select_values(bank, "SELECT count(*) FROM samples")[0]


def count_teacher_inputs(monkeypatch):
    """Return a dict that counts the images and texts that the teacher embeds from now on."""
    counts = {"images": 0, "texts": 0}
    submit_crops = TeacherEncoder.submit_crops
    create_text_step = Extractor.create_text_step

    def count_images(encoder, crops, *arguments):
        counts["images"] += len(crops)
        return submit_crops(encoder, crops, *arguments)

    def count_texts(extractor, texts, *arguments):
        counts["texts"] += len(texts)
        return create_text_step(extractor, texts, *arguments)

    monkeypatch.setattr(TeacherEncoder, "submit_crops", count_images)
    monkeypatch.setattr(Extractor, "create_text_step", count_texts)
    return counts
