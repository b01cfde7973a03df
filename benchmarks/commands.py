"""Time of each command on photographs, and on a tenth of them: python -m benchmarks.commands PHOTOS

The teacher is tiny, so the times are loopclip's overhead. Each command runs in a new process, as it does for a user.
Then all run again in this process, which gives the time of the Python API after its imports. `demo` is left out,
since its input is fixed.
"""

import csv
import io
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Annotated, Literal, get_args

import pyarrow as pa
import pyarrow.parquet as pq
import typer

import loopclip
from benchmarks.measure import run_loopclip
from benchmarks.scale import TINY_CLIP_CONFIG, save_random_clip, write_shard
from loopclip.bank.images import read_image_bytes
from loopclip.bank.sources import SourceOptions, open_splits
from loopclip.cli import app
from loopclip.distill.demo import save_crowded_scenes
from loopclip.distill.export.metadata import ExportFormat
from loopclip.ledgers.writer import read_ledger_rows
from loopclip.runtime.console import log_info, print_rows
from loopclip.runtime.workspace import Workspace

# The number of runs and of training steps grows with the number of images.
IMAGES_PER_RUN = 100
IMAGES_PER_STEP = 50
IMAGES_PER_TEST_IMAGE = 5
LAZY_MODULES = ("loopclip.ledgers.report", "onnxruntime", "onnxscript", "open_clip", "pandas", "zarr")

Interface = Literal["cli", "api", "both"]
Photo = tuple[bytes, str]  # an encoded image and its class name
Command = tuple[str, list[object]]  # a title and the arguments


def read_labeled_photos(data: str, split: str) -> list[Photo]:
    source = open_splits(data, SourceOptions())[split]
    return [
        (read_image_bytes(record.image), source.classes[record.label])
        for record in source.iterate_records()
        if record.label is not None
    ]


def write_class_directories(directory: Path, photos: Sequence[Photo]) -> list[dict[str, str]]:
    """Write `photos` to a subdirectory for each class.

    Returns table rows with synthetic captions, whose paths are relative to the parent of `directory`.
    """
    rows = []
    for index, (image_bytes, label) in enumerate(photos):
        relative_path = f"{directory.name}/{label}/{index}.jpg"
        (directory / label).mkdir(parents=True, exist_ok=True)
        (directory.parent / relative_path).write_bytes(image_bytes)
        rows.append({"image": relative_path, "caption": f"photograph {index}, of a {label}", "label": label})
    return rows


def write_sources(directory: Path, photos: Sequence[Photo]) -> dict[str, Path]:
    """Write `photos` to `directory` in each source format, and return the paths by format."""
    paths = {
        "CSV": directory / "rows.csv",
        "JSONL": directory / "rows.jsonl",
        "Parquet": directory / "rows.parquet",
        "COCO": directory / "coco.json",
        "folder": directory / "photos",
        "WebDataset": directory / "shard.tar",
    }
    rows = write_class_directories(paths["folder"], photos)
    images = [image_bytes for image_bytes, _ in photos]
    with paths["CSV"].open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    paths["JSONL"].write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    pq.write_table(pa.Table.from_pylist(rows).set_column(0, "image", pa.array(images)), paths["Parquet"])
    coco = {
        "images": [{"id": index, "file_name": row["image"]} for index, row in enumerate(rows)],
        "annotations": [{"image_id": index, "caption": row["caption"]} for index, row in enumerate(rows)],
    }
    paths["COCO"].write_text(json.dumps(coco), encoding="utf-8")
    samples = ({"jpg": image, "txt": row["caption"].encode()} for row, image in zip(rows, images, strict=True))
    write_shard(paths["WebDataset"], samples)
    return paths


def iterate_commands(directory: Path, photos: Sequence[Photo], test_photos: Sequence[Photo]) -> Iterator[Command]:
    """Yield the commands for the workspace `directory`. Run each before taking the next, which may need its output."""
    teacher = save_random_clip(directory / "a", TINY_CLIP_CONFIG)
    other_teacher = save_random_clip(directory / "b", TINY_CLIP_CONFIG)
    sources = write_sources(directory / "data", photos)
    table_path = sources["CSV"]
    test_directory = directory / "scored"
    write_class_directories(test_directory, test_photos)
    steps = ("--steps", len(photos) // IMAGES_PER_STEP)

    build = ("bank", "build", "--teacher")
    yield "bank build, another teacher", [*build, other_teacher, "--data", table_path, "--name", "other"]
    for source_format, path in sources.items():
        yield f"bank build, {source_format}", [*build, teacher, "--data", path, "--name", source_format]
    yield "bank build --dry-run", [*build, teacher, "--data", table_path, "--dry-run"]
    yield "run", ["run", "--teacher", other_teacher, "--data", test_directory, "--student", "1b2i", *steps]
    yield "bank consensus", ["bank", "consensus", "CSV", "other"]
    query = "SELECT key AS image_id, embedding AS features FROM image_embeddings"
    features_path = directory / "features.parquet"
    pq.write_table(pa.Table.from_pylist(loopclip.bank_sql(query, bank="CSV", home=directory)), features_path)
    yield "bank import", ["bank", "import", features_path, "--data", table_path, "--teacher", teacher]
    yield "bank add", ["bank", "add", "--bank", "CSV", "--eval", f"test={test_directory}", "--views", 2]
    yield "bank info", ["bank", "info", "--bank", "CSV"]
    yield "bank sql", ["bank", "sql", "SELECT split, count(*) FROM samples GROUP BY ALL", "--bank", "CSV"]
    yield "bank search", ["bank", "search", "a church", "--bank", "CSV"]
    yield "bank verify", ["bank", "verify", "--bank", "CSV"]
    yield "size", ["size", "--bank", "CSV"]
    yield "distill", ["distill", "--bank", "CSV", "--student", "1b2i", *steps, "--name", "run"]
    yield "distill --init", ["distill", "--bank", "CSV", "--init", "run", *steps, "--name", "longer"]
    # No student meets this limit, so every stage is trained.
    yield "distill, a target", ["distill", "--bank", "CSV", "--max-latency-ms", 0.001, *steps, "--name", "target"]
    yield "sweep", ["sweep", "--bank", "CSV", "--students", "1b2i", "--arms", "mse,infonce", "--seeds", "0,1", *steps]
    yield "eval", ["eval", "run"]
    adapt_arguments = ("run", "--data", table_path, "--test", test_directory, *steps)
    yield "adapt fewshot", ["adapt", "fewshot", *adapt_arguments, "--shots", 2]
    yield "adapt unlearn", ["adapt", "unlearn", *adapt_arguments, "--shots", 2, "--seeds", 0]
    boxes_path = save_crowded_scenes(directory / "crowded", len(photos) // 5)
    grounding_flags = ("--width", 64, "--layers", 1, "--batch-size", 32, "--epochs", 1)
    yield "adapt ground", ["adapt", "ground", "run", "--data", boxes_path, *grounding_flags, "--name", "boxes"]
    yield "adapt locate", ["adapt", "locate", "boxes", next(boxes_path.parent.rglob("*.png")), "the red ring"]
    yield from iterate_run_commands(directory, table_path, len(photos))


def iterate_run_commands(directory: Path, table_path: Path, image_count: int) -> Iterator[Command]:
    """Yield the commands that use the finished run `run` of the bank `CSV`."""
    for export_format in get_args(ExportFormat):
        yield (
            f"export, {export_format}",
            ["export", "run", "--format", export_format, "--out", directory / export_format],
        )
    yield "export, int8", ["export", "run", "--format", "onnx", "--int8", "--out", directory / "int8"]
    texts_path = directory / "texts.txt"
    texts_path.write_text("\n".join(f"photograph number {index}" for index in range(image_count)), encoding="utf-8")
    for title, model in (("a run", "run"), ("int8", directory / "int8")):
        yield f"embed, {title}", ["embed", model, table_path, "--out", directory / f"{title}.parquet"]
        yield (
            f"embed texts, {title}",
            ["embed", model, "--texts", texts_path, "--out", directory / f"{title}, texts.parquet"],
        )
        yield f"classify, {title}", ["classify", model, table_path]
    index_path = directory / "index.parquet"
    embed_with_teacher = ("embed", "teacher", table_path, "--bank", "CSV", "--out", index_path)
    yield "embed, the teacher", [*embed_with_teacher]
    yield "embed --append, no change", [*embed_with_teacher, "--append"]
    yield "compare", ["compare", "run", "--index", index_path, "--data", table_path, "--queries", texts_path]
    yield "bank search --model", ["bank", "search", "a church", "--bank", "CSV", "--model", "run"]
    yield "score", ["score", "run", table_path]
    for index in range(image_count // IMAGES_PER_RUN):
        copy_run(Workspace(directory), "run", f"copy-{index}")
    yield "list", ["list"]
    yield "ledger sql", ["ledger", "sql", "SELECT run, dataset, kept FROM final"]
    yield "report", ["report"]
    yield "bank revert", ["bank", "revert", "--bank", "CSV"]
    yield "remove, a run", ["remove", "longer"]
    yield "remove, a bank", ["remove", "CSV", "--force"]


def copy_run(workspace: Workspace, name: str, copy_name: str) -> None:
    """Copy the run `name` as a seed group of its own, so that `workspace` grows without training."""
    shutil.copytree(workspace.runs_directory / name, workspace.runs_directory / copy_name, copy_function=os.link)
    rows = read_ledger_rows(workspace.get_ledger_path(name))
    lines = [json.dumps(row | {"run": copy_name, "setup": copy_name}) + "\n" for row in rows]
    workspace.get_ledger_path(copy_name).write_text("".join(lines), encoding="utf-8")


def run_in_process(*arguments: object) -> None:
    with redirect_stdout(io.StringIO()):
        app([str(argument) for argument in arguments], standalone_mode=False)


def time_commands(
    run_command: Callable[..., object], photos: Sequence[Photo], test_photos: Sequence[Photo]
) -> dict[str, float]:
    """Run every command with `run_command` in a new workspace, and return its seconds by title."""
    seconds = {}
    with tempfile.TemporaryDirectory() as directory:
        for title, arguments in iterate_commands(Path(directory), photos, test_photos):
            start_time = time.perf_counter()
            run_command(*arguments, "--home", directory)
            seconds[title] = time.perf_counter() - start_time
            log_info(f"{title} took {seconds[title]:.2f} s on {len(photos):,} images.")
    return seconds


def import_libraries() -> None:
    """Import the Python API and the libraries that it imports on use, so that no command's time includes them."""
    for name in loopclip.__all__:
        getattr(loopclip, name)
    for module_name in LAZY_MODULES:
        import_module(module_name)


def sample_evenly(photos: Sequence[Photo], count: int) -> Sequence[Photo]:
    return photos[:: max(len(photos) // count, 1)][:count]


def main(
    data: Annotated[str, typer.Argument(help="Use these JPEG photographs, in labelled `train` and `val` splits.")],
    images: Annotated[int, typer.Option(min=1000, help="Use this many training images for the large input.")] = 1000,
    interface: Annotated[Interface, typer.Option(help="Time the command line, the Python API or both.")] = "both",
) -> None:
    photos = read_labeled_photos(data, "train")
    test_photos = read_labeled_photos(data, "val")
    import_libraries()
    runners: dict[str, Callable[..., object]] = {"cli": run_loopclip, "api": run_in_process}
    columns = {}
    for name in runners if interface == "both" else [interface]:
        for image_count in (images // 10, images):
            subset = sample_evenly(photos, image_count)
            test_subset = sample_evenly(test_photos, image_count // IMAGES_PER_TEST_IMAGE)
            columns[f"{name}, {len(subset):,}"] = time_commands(runners[name], subset, test_subset)
    titles = next(iter(columns.values()))
    print_rows([{"command": title} | {name: seconds[title] for name, seconds in columns.items()} for title in titles])


if __name__ == "__main__":
    typer.run(main)
