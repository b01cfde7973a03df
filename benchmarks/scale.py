"""Time and memory on large synthetic banks: python -m benchmarks.scale"""

import io
import tarfile
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import open_clip
import pyarrow as pa
import pyarrow.parquet as pq
import typer
from PIL import Image

from benchmarks.measure import Measurement, run_loopclip, run_python
from loopclip.bank.perceptual_hash import PERCEPTUAL_HASH_BYTES
from loopclip.bank.store.arrays import ZARR_DIRECTORY, ArrayWriter, open_zarr_group
from loopclip.bank.store.manifest import TRAIN, Manifest, Part, Revision, SourceEntry, sync_and_checksum
from loopclip.bank.store.reader import Bank, open_bank
from loopclip.bank.store.tables import to_vector_column, write_table
from loopclip.bank.teachers.loading import TEACHER_DIRECTORY, load_teacher
from loopclip.bank.write.commit import commit_revision, create_pending_revision
from loopclip.bank.write.holdout import HOLDOUT_RANK_LIMIT
from loopclip.bank.write.splits import append_splits_part
from loopclip.bank.write.tasks import LARGE_PART_SIZE
from loopclip.distill.demo import save_open_clip
from loopclip.ledgers.writer import read_ledger_rows
from loopclip.models.config import CLIP_PREPROCESS, TeacherInfo
from loopclip.runtime.console import print_rows

IMAGE_SIZE = 8
EMBED_DIM = 8
PERCEPTUAL_HASH_STD = [30, 8, 8] + [16] * (PERCEPTUAL_HASH_BYTES - 3)  # mean colors, then a pattern of norm 127
TINY_CLIP_CONFIG = {
    "embed_dim": EMBED_DIM,
    "vision_cfg": {"layers": 1, "width": 16, "image_size": IMAGE_SIZE, "patch_size": 4, "head_width": 16},
    "text_cfg": {"layers": 1, "width": 16, "heads": 1},
}
RETRIEVAL_PROGRAM = """import torch
from loopclip.evals.metrics import compute_retrieval_recall
images, texts = (torch.nn.functional.normalize(torch.randn(count, 512)) for count in (5000, 25000))
compute_retrieval_recall(images, texts, torch.arange(25000) // 5, torch.arange(5000), torch.arange(25000))"""


def save_random_clip(directory: Path, config: dict[str, Any]) -> str:
    """Save a randomly initialized open_clip model of `config` in `directory`, and return its `local-dir:` name."""
    return f"local-dir:{save_open_clip(directory, open_clip.CLIP(**config), config)}"


def write_synthetic_bank(bank_directory: Path, row_count: int, embed_dim: int, teacher: str | None = None) -> Bank:
    """Write a bank of `row_count` random unit vectors directly in the stored format, without running `teacher`."""
    rng = np.random.default_rng(0)
    parts = []
    open_zarr_group(bank_directory / ZARR_DIRECTORY)
    teacher_info = TeacherInfo(name="synthetic", library="none", embed_dim=embed_dim, preprocess=CLIP_PREPROCESS)
    if teacher:
        teacher_directory = bank_directory / TEACHER_DIRECTORY
        teacher_info = load_teacher(teacher).save(teacher_directory, "synthetic")
        parts.append(Part(name=TEACHER_DIRECTORY, files=sync_and_checksum(bank_directory, teacher_directory.iterdir())))
    for start in range(0, row_count, LARGE_PART_SIZE):
        rows = np.arange(start, min(start + LARGE_PART_SIZE, row_count))
        parts.append(
            write_synthetic_part(bank_directory, f"part-000-{start // LARGE_PART_SIZE:06}", rows, embed_dim, rng)
        )
    source = SourceEntry(name="synthetic", split=TRAIN, count=row_count, fingerprint="")
    manifest = Manifest(teacher=teacher_info, layers=(), grid=0, sources=(source,), parts=tuple(parts))
    revision = Revision(request="synthetic", views=1, precision="fp32")
    pending_revision = create_pending_revision(bank_directory, manifest, revision)
    return commit_revision(bank_directory, append_splits_part(pending_revision))


def write_synthetic_part(
    bank_directory: Path, name: str, rows: np.ndarray, embed_dim: int, rng: np.random.Generator
) -> Part:
    """Write the part `name`, with a random embedding and perceptual hash, and the same tiny image, for all `rows`."""
    row_count = len(rows)
    zeros = np.zeros(row_count, np.int64)
    image_buffer = io.BytesIO()
    Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE)).save(image_buffer, "PNG")
    pooled = rng.standard_normal((row_count, embed_dim), np.float32)
    pooled = (pooled / np.linalg.norm(pooled, axis=1, keepdims=True)).astype(np.float16)
    view_params = np.array([0, 0, IMAGE_SIZE, IMAGE_SIZE, 0, 1, 1, 1], np.float32)
    arrays = ArrayWriter(bank_directory, name)
    arrays.append_bytes("pixels", [image_buffer.getvalue()] * row_count)
    arrays.append("index", np.stack([rows, zeros - 1, zeros, zeros], 1))
    arrays.append("view0_params", np.tile(view_params, (row_count, 1)))
    arrays.append("view0_pooled", pooled)
    arrays.append("signature", rng.normal(0, PERCEPTUAL_HASH_STD, (row_count, PERCEPTUAL_HASH_BYTES)).astype(np.int8))

    keys = pa.array(rows).cast(pa.string())
    tables = {
        "records": {
            "key": keys,
            "split": pa.repeat(TRAIN, row_count),
            "label": pa.nulls(row_count, pa.string()),
            "content_hash": rows,
            "holdout_rank": rng.integers(HOLDOUT_RANK_LIMIT, size=row_count),
            "part": pa.repeat(name, row_count),
            "position": np.arange(row_count),
        },
        "image_embeddings": {"key": keys, "view": zeros, "embedding": to_vector_column(pooled)},
    }
    paths = [write_table(bank_directory, "captions", name, [])]
    for table_name, columns in tables.items():
        (bank_directory / table_name).mkdir(exist_ok=True)
        paths.append(bank_directory / table_name / f"{name}.parquet")
        pq.write_table(pa.table(columns), paths[-1])
    return Part(name=name, files=sync_and_checksum(bank_directory, paths + arrays.close()), source=0, rows=row_count)


def write_noise_images(path: Path, image_count: int) -> Path:
    """Write a Parquet source of `image_count` random PPM images to `path`."""
    rng = np.random.default_rng(0)
    header = f"P6 {IMAGE_SIZE} {IMAGE_SIZE} 255\n".encode()
    images = [header + rng.bytes(3 * IMAGE_SIZE**2) for _ in range(image_count)]
    pq.write_table(pa.table({"image": images}), path, row_group_size=8192)
    return path


def write_shard(path: Path, samples: Iterable[Mapping[str, bytes]]) -> None:
    """Write a WebDataset tar to `path`. Each of `samples` maps an extension to that file's content."""
    with tarfile.open(path, "w") as archive:
        for index, sample in enumerate(samples):
            for extension, data in sample.items():
                member = tarfile.TarInfo(f"{index:05}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def main(
    rows: Annotated[int, typer.Option(help="Open, train on and search a bank of this many rows.")] = 10_000_000,
    built: Annotated[int, typer.Option(help="Build banks of this many images, and of a tenth of that.")] = 1_000_000,
) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        common_flags = ("--device", "cpu", "--home", directory)
        teacher = save_random_clip(directory / "teacher", TINY_CLIP_CONFIG)
        bank = write_synthetic_bank(directory / "banks/large", rows, EMBED_DIM, teacher)
        start_time = time.perf_counter()
        open_bank(bank.root)
        results = {f"open {rows:,} rows": Measurement(time.perf_counter() - start_time)}
        results["bank info"] = run_loopclip("bank", "info", "--home", directory)
        results["distill, 50 steps and scores"] = run_loopclip("distill", "--steps", 50, "--name", "run", *common_flags)
        first_step = next(row for row in read_ledger_rows(directory / "ledgers/run.jsonl") if row["kind"] == "train")
        imports = run_python("-c", "import loopclip.cli, loopclip.distill.train.train")
        results["imports alone"] = imports
        results["distill, imports and first step"] = Measurement(imports.seconds + first_step["seconds"])
        results["bank search"] = run_loopclip("bank", "search", "a dog", *common_flags)
        results["bank verify"] = run_loopclip("bank", "verify", "--home", directory)
        results["retrieval, 5,000 × 25,000"] = run_python("-c", RETRIEVAL_PROGRAM)
        for image_count in (built // 10, built):
            data_path = write_noise_images(directory / f"{image_count}.parquet", image_count)
            results[f"bank build, {image_count:,} images"] = run_loopclip(
                "bank", "build", "--teacher", teacher, "--data", data_path, "--batch-size", 512, *common_flags
            )
    print_rows(
        [{"work": name, "seconds": result.seconds, "private_gb": result.peak_gb} for name, result in results.items()]
    )


if __name__ == "__main__":
    typer.run(main)
