"""The host's CPU time per image, with the model stubbed out: python -m benchmarks.feeding PHOTOS

It runs the accelerator's code path, with its decoding processes, on any Linux machine.
"""

import io
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

import numpy as np
import open_clip
import torch
import typer
from PIL import Image
from torch.utils.data import default_collate

import loopclip
from benchmarks.measure import ROOT, run_python
from benchmarks.scale import save_random_clip
from loopclip.bank import packed_images
from loopclip.bank.images import decode_image
from loopclip.bank.packed_images import ViewRenderer
from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.encoder import PendingFeatures, TeacherEncoder
from loopclip.bank.write import revision_writer, tasks, workers
from loopclip.distill.train import data as data_module
from loopclip.distill.train.data import BatchDataset
from loopclip.distill.train.job import prepare_job
from loopclip.distill.train.request import DistillRequest
from loopclip.runtime.cli_options import FormatOption
from loopclip.runtime.console import PrintFormat, print_rows
from loopclip.runtime.parallel import count_usable_cores, iterate_batches
from loopclip.runtime.sql import Row

WEB_IMAGE_SIZE = (500, 375)
CAMERA_IMAGE_SIZE = (2400, 1800)
INPUT_SIZE = 224
BATCH_SIZE = 256
VIEW_COUNT = 16
CAPTIONS_PER_IMAGE = 5
DEPTH = 12
WIDTH = 768
EMBED_DIM = 512
# This teacher stores as many bytes for each view as a ViT-B/16.
TEACHER_CONFIG: dict[str, Any] = {
    "embed_dim": EMBED_DIM,
    "vision_cfg": {"image_size": INPUT_SIZE, "patch_size": 56, "layers": DEPTH, "width": WIDTH, "mlp_ratio": 0.125},
    "text_cfg": {"layers": 1, "width": 16, "heads": 2},
}
SMALL_TEACHER_CONFIG = TEACHER_CONFIG | {
    "vision_cfg": {"image_size": INPUT_SIZE, "patch_size": 56, "layers": 1, "width": 16, "head_width": 16}
}
OPEN_CLIP_LOADER_PROGRAM = """import sys, open_clip, torch
from pathlib import Path
from PIL import Image
transform = open_clip.image_transform(224, is_train=False)
paths = sorted(Path(sys.argv[1]).parent.glob("*.jpg"))
def load_batch(batch):
    return torch.stack([transform(Image.open(path)) for path in batch])
options = {"num_workers": int(sys.argv[2]), "collate_fn": load_batch, "multiprocessing_context": "fork"}
for _ in torch.utils.data.DataLoader(paths, batch_size=16, **options):
    pass"""


class CpuTime(NamedTuple):
    """CPU seconds. A child process is counted once it has exited."""

    process: float
    all_processes: float


def read_cpu_time() -> CpuTime:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    process_seconds = time.process_time()
    return CpuTime(process_seconds, process_seconds + children.ru_utime + children.ru_stime)


def measure_cpu_time(function: Callable[[], object]) -> CpuTime:
    start_time = read_cpu_time()
    function()
    return CpuTime(*(end - start for start, end in zip(start_time, read_cpu_time(), strict=True)))


def build_row(workload: str, seconds: float, image_count: int, reference_seconds: float | None = None) -> Row:
    """Format the `seconds` that `workload` took for `image_count` images. `reference_seconds` is for one image."""
    seconds_per_image = seconds / image_count
    return {
        "work": workload,
        "microseconds": round(1e6 * seconds_per_image),
        "times_open_clip": reference_seconds and round(reference_seconds / seconds_per_image, 2),
    }


def generate_mosaics(photos: list[Image.Image], size: tuple[int, int], image_count: int) -> Iterator[bytes]:
    """Yield JPEGs of `size`, tiled from `photos` at their own resolution, so that they have a photograph's detail."""
    width, height = size
    rng = np.random.default_rng(0)
    for _ in range(image_count):
        canvas = Image.new("RGB", size)
        top = -int(rng.integers(100))
        while top < height:
            left = -int(rng.integers(100))
            row_height = height
            while left < width:
                tile = photos[rng.integers(len(photos))]
                canvas.paste(tile, (left, top))
                left += tile.width
                row_height = min(row_height, tile.height)
            top += row_height
        buffer = io.BytesIO()
        canvas.save(buffer, "JPEG", quality=90)
        yield buffer.getvalue()


def write_images(directory: Path, images: Iterable[bytes], caption_count: int) -> Path:
    """Write `images` to `directory`, and return a CSV file that gives each `caption_count` synthetic captions."""
    directory.mkdir()
    lines = ["image,caption"]
    for index, image in enumerate(images):
        path = directory / f"{index:06}.jpg"
        path.write_bytes(image)
        lines += [f"{path},Sentence {number} about what photograph {index} shows" for number in range(caption_count)]
    table_path = directory / "captions.csv"
    table_path.write_text("\n".join(lines))
    return table_path


def measure_open_clip_loader(images: list[bytes], is_train: bool) -> float:
    """Return the CPU seconds per image of open_clip's loader workers, without reading files or sending batches."""
    transform = open_clip.image_transform(INPUT_SIZE, is_train=is_train)

    def load_batches() -> None:
        for batch in iterate_batches(images, BATCH_SIZE):
            default_collate([transform(Image.open(io.BytesIO(data)).convert("RGB")) for data in batch])

    return measure_cpu_time(load_batches).process / len(images)


@contextmanager
def stub_device_work() -> Iterator[None]:
    """Take the code path of CUDA, with constants in place of the resampler's and the teacher's results."""
    pooled = torch.ones(1, EMBED_DIM, dtype=torch.float16)
    layers = torch.ones(1, DEPTH, 1, WIDTH, dtype=torch.float16)

    def render_view(renderer: ViewRenderer, view: int) -> tuple[np.ndarray, None]:
        return renderer.get_image_indices(view), None

    def submit_crops(_: object, crops: np.ndarray, color_factors: None, has_layers: bool) -> dict[str, PendingFeatures]:
        rows = {"pooled": pooled, "layers": layers} if has_layers else {"pooled": pooled}
        return {kind: PendingFeatures(torch.cat([row] * len(crops))) for kind, row in rows.items()}

    def submit_tokens(_: object, tokens: torch.Tensor, on_progress: object) -> PendingFeatures:
        return PendingFeatures(pooled.repeat(len(tokens), 1))

    with (
        patch.object(ViewRenderer, "render_view", render_view),
        patch.object(TeacherEncoder, "submit_crops", submit_crops),
        patch.object(TeacherEncoder, "submit_tokens", submit_tokens),
        patch.object(revision_writer, "measure_min_cosine", return_value=None),
        patch.object(workers, "should_fork_workers", return_value=True),
        patch.object(packed_images, "should_send_whole_images", lambda *_: True),
    ):
        yield


def measure_stage_one(teacher: str, source: Path, view_count: int, directory: Path) -> tuple[Bank, CpuTime]:
    """Build a bank of `source`, and measure the writing of its parts. Only `all_processes` includes the forks."""
    cpu_times = []

    def add_measurement(function: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: cpu_times.append(measure_cpu_time(lambda: function(*arguments)))

    with (
        stub_device_work(),
        patch.object(revision_writer, "run_tasks", add_measurement(tasks.run_tasks)),
        patch.object(tasks, "write_parts", add_measurement(tasks.write_parts)),
        patch.object(tasks, "SMALL_PART_COUNT", 0),  # as in a large bank
    ):
        bank = loopclip.build_bank(
            teacher=teacher, data=source, views=view_count, batch_size=BATCH_SIZE, device="cpu", home=directory
        )
    assert bank is not None
    pipeline_time, task_time = cpu_times
    return bank, CpuTime(pipeline_time.process, task_time.all_processes)


def measure_stage_two(bank: Bank, reference_seconds: float, directory: Path) -> Iterator[Row]:
    """Measure two epochs of the training loader on `bank`. The second reads cached crops."""
    request = DistillRequest(
        bank=bank, student="1b1i", image_size=INPUT_SIZE, batch_size=BATCH_SIZE, epochs=2, device="cpu", home=directory
    )
    job = prepare_job(request)
    dataset = BatchDataset(job.run_config, job.bank, job.rows, None, job.device_context)
    steps = range(len(job.rows) // BATCH_SIZE)

    def load_epoch() -> None:
        for _ in data_module.iterate_device_batches(dataset, steps, worker_count=1):
            pass

    with patch.object(data_module, "should_fork_workers", return_value=True):
        for workload in ("stage two's loader", "stage two's loader, crops cached"):
            seconds = measure_cpu_time(load_epoch).all_processes
            yield build_row(workload, seconds, len(steps) * BATCH_SIZE, reference_seconds)


def measure_web_images(images: list[bytes], directory: Path) -> Iterator[Row]:
    """Measure the host's share of both stages on `images`."""
    teacher = save_random_clip(directory / "teacher", TEACHER_CONFIG)
    source = write_images(directory / "web", images, CAPTIONS_PER_IMAGE)
    reference_images = images[:BATCH_SIZE]
    reference_seconds = measure_open_clip_loader(reference_images, is_train=False)
    bank, one_view = measure_stage_one(teacher, source, 1, directory)
    _, many_views = measure_stage_one(teacher, source, VIEW_COUNT, directory)
    further_view_count = len(images) * (VIEW_COUNT - 1)
    yield build_row("main process, a new image", one_view.process, len(images))
    yield build_row("main process, a further view", many_views.process - one_view.process, further_view_count)
    yield build_row("all processes, an image with 1 view", one_view.all_processes, len(images), reference_seconds)
    yield build_row(f"all processes, an image with {VIEW_COUNT} views", many_views.all_processes, len(images))
    yield from measure_stage_two(bank, measure_open_clip_loader(reference_images, is_train=True), directory)


def measure_camera_images(images: Iterable[bytes], image_count: int, directory: Path) -> Iterator[Row]:
    """Measure `bank build` with a negligible teacher and open_clip's loader on `images`, as whole processes."""
    teacher = save_random_clip(directory / "small_teacher", SMALL_TEACHER_CONFIG)
    source = write_images(directory / "camera", images, 1)
    measurements = []
    for arguments in (
        ("-c", OPEN_CLIP_LOADER_PROGRAM, source, count_usable_cores()),
        (
            ROOT / "cli.py",
            "bank",
            "build",
            "--teacher",
            teacher,
            "--data",
            source,
            "--device",
            "cpu",
            "--home",
            directory,
        ),
    ):
        start_seconds = read_cpu_time().all_processes
        wall_seconds = run_python(*arguments).seconds
        measurements.append((read_cpu_time().all_processes - start_seconds, wall_seconds))
    for clock, reference_seconds, seconds in zip(("CPU", "wall"), *measurements, strict=True):
        workload = f"bank build, a camera image, {clock} time"
        yield build_row(workload, seconds, image_count, reference_seconds / image_count)


def main(
    photos: Annotated[Path, typer.Argument(help="Tile the test images from the JPEG photographs in this directory.")],
    images: Annotated[int, typer.Option(min=2 * BATCH_SIZE, help="Use this many images of 500 px.")] = 2048,
    camera_images: Annotated[int, typer.Option(min=4, help="Use this many images of 2400 × 1800 px.")] = 1000,
    format: FormatOption = PrintFormat.table,
) -> None:
    torch.set_num_threads(1)
    paths = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    tiles = [decode_image(path.read_bytes()) for path in paths[:: len(paths) // 500 + 1]]
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, XDG_CACHE_HOME=directory):
        rows = list(measure_web_images(list(generate_mosaics(tiles, WEB_IMAGE_SIZE, images)), Path(directory)))
        mosaics = generate_mosaics(tiles, CAMERA_IMAGE_SIZE, camera_images)
        rows += measure_camera_images(mosaics, camera_images, Path(directory))
    print_rows(rows, format)


if __name__ == "__main__":
    typer.run(main)
