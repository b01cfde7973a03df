"""Throughput of loopclip against reference implementations: python -m benchmarks.speed --data CAPTIONS.csv"""

import json
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import numpy as np
import open_clip
import torch
import typer
import zarr

from benchmarks.measure import Measurement, run_loopclip, run_python
from benchmarks.open_clip_trainer import COMPILE_FLAGS, train_with_open_clip, write_caption_table
from benchmarks.scale import save_random_clip, write_shard, write_synthetic_bank
from loopclip.bank.images import read_image_bytes
from loopclip.bank.sources import SourceOptions, open_splits
from loopclip.distill.demo import TEACHER_CONFIG, save_scenes
from loopclip.runtime.cli_options import FormatOption
from loopclip.runtime.console import PrintFormat, log_info, print_rows
from loopclip.runtime.device import create_device_context
from loopclip.runtime.parallel import get_default_worker_count
from loopclip.runtime.sql import Row

WARMUP_STEPS = 2  # they include compilation, and are not measured
NARROW_VISION_CONFIG = {"width": 240, "head_width": 60}
NARROW_TEXT_CONFIG = {"width": 128, "heads": 2, "layers": 4}
GPU_IMAGE_REPEATS = 8  # in stage one, since worker startup would dominate a single pass over the images
GPU_VIEW_COUNT = 40  # of each image, in the row of many views
# The shapes that 0.3.0 chose for a ViT-B/16, by default and at --speedup 16.
OLD_DEFAULT_SHAPE = {"student": "9b1i+1b2i+1b1i", "speedup": 4, "image_size": 224}
OLD_SMALL_SHAPE = {"student": "9b1i+1b2i+1b1i", "speedup": 16, "image_size": 160}
# For 128 images, these give about as many prompts per image as ImageNet's test has.
CLASS_COUNT = 10
TEMPLATE_COUNT = 20


class Throughput(NamedTuple):
    rates: Sequence[float]  # per second
    peak_gb: float | None = None

    @property
    def median_rate(self) -> float:
        return median(self.rates)

    def format_range(self) -> str:
        return f"{min(self.rates):,.4g}–{max(self.rates):,.4g}"


def build_row(
    workload: str, measured: Throughput, reference_name: str | None = None, reference: Throughput | None = None
) -> Row:
    """Report loopclip's `measured` throughput on `workload`, beside that of `reference` if there is one."""
    return {
        "work": workload,
        "against": reference_name,
        "ratio": reference and measured.median_rate / reference.median_rate,
        "ours": measured.median_rate,
        "our_spread": measured.format_range(),
        "our_gb": measured.peak_gb,
        "peer": reference and reference.median_rate,
        "peer_spread": reference and reference.format_range(),
        "peer_gb": reference and reference.peak_gb,
    }


def parse_throughput(
    measurement: Measurement, pattern: str = r"rate ([\d.]+)", skip_count: int = WARMUP_STEPS
) -> Throughput:
    """Read the rates that `pattern` captures in the output of `measurement`, except the first `skip_count`."""
    rates = [float(rate.replace(",", "")) for rate in re.findall(pattern, measurement.output)]
    return Throughput(rates[skip_count:], measurement.peak_gb)


def measure_command_rate(run_command: Callable[[], Measurement], repeat_count: int = 1) -> Throughput:
    measurements = [run_command() for _ in range(repeat_count)]
    return Throughput([1 / measurement.seconds for measurement in measurements], measurements[0].peak_gb)


class SpeedBenchmark:
    """The comparisons, on the caption table at `data_path`. If that is None, they use a tiny model and scenes."""

    def __init__(self, directory: Path, data_path: Path | None, is_deterministic: bool, is_compiled: bool) -> None:
        self.directory = directory
        self.is_tiny = data_path is None
        self.is_deterministic = is_deterministic
        self.is_compiled = is_compiled and not self.is_tiny
        self.device_context = create_device_context()
        self.device = self.device_context.device.type
        self.is_gpu_sized = not self.is_tiny and self.device != "cpu"
        self.worker_count = get_default_worker_count(self.device)
        self.common_flags = ("--devices", 1, "--home", directory)
        sizes = {"tiny": (4, 4, 24), "cpu": (16, 6, 128)}.get("tiny" if self.is_tiny else self.device, (256, 12, 3000))
        self.batch_size, self.step_count, image_count = sizes
        self.teacher_config = TEACHER_CONFIG if self.is_tiny else open_clip.get_model_config("ViT-B-16-quickgelu")
        self.teacher = save_random_clip(directory / "teacher", self.teacher_config)
        data_path = data_path or save_scenes(directory / "scenes", "train", image_count)
        (source,) = open_splits(str(data_path), SourceOptions()).values()
        self.records = list(islice(source.iterate_records(), image_count))
        pairs = [(record.image, caption) for record in self.records for caption in record.captions]
        self.table_path = write_caption_table(directory / "all.tsv", pairs)

    @cached_property
    def bank_name(self) -> str:
        """The name of a bank of the records, which is built on first use."""
        self.build_bank("bank", self.table_path, view_count=2 if self.is_gpu_sized else 1)
        return "bank"

    def run_reference(self, loop_name: str, *arguments: object) -> Measurement:
        return run_python("-m", "benchmarks.peers", loop_name, self.device, *arguments)

    def build_bank(self, name: str, table_path: Path, view_count: int) -> Throughput:
        """Build the bank `name` from `table_path`, and return the final rate of its extraction, in views."""
        flags = ("--teacher", self.teacher, "--data", table_path, "--name", name, *self.common_flags)
        measurement = run_loopclip("bank", "build", "--views", view_count, *flags)
        progress_pattern = rf"{re.escape(table_path.name)}: .* ([\d,.]+)/s, 0:00:00 left"
        throughput = parse_throughput(measurement, progress_pattern, skip_count=0)
        return throughput._replace(rates=[view_count * throughput.rates[-1]])

    def train_student(self, batch_size: int, step_count: int, **keywords: object) -> Throughput:
        """Return the samples per second of rounds of `step_count` steps, for the `keywords` of `distill`."""
        keywords |= {"bank": self.bank_name, "home": str(self.directory), "batch_size": batch_size}
        keywords |= {"deterministic": self.is_deterministic, "compile": self.is_compiled}
        measurement = run_python("-m", "benchmarks.training_steps", step_count, json.dumps(keywords))
        return parse_throughput(measurement, skip_count=0)

    def train_open_clip_student(self, student: str) -> Throughput:
        """Train `student` with open_clip's trainer, compiled on a GPU, and otherwise in the faster mode."""
        pairs = [(record.image, record.captions[0]) for record in self.records]
        table_path = write_caption_table(self.directory / "pairs.tsv", (pairs * 8)[: self.batch_size * self.step_count])
        flags = ("--batch-size", self.batch_size, "--epochs", 1, "--log-every-n-steps", 1, "--save-frequency", 0)
        modes: list[tuple[str, ...]] = [] if self.is_gpu_sized else [()]
        if not self.is_tiny:
            modes.append(COMPILE_FLAGS)
        measurements = [train_with_open_clip(student, self.teacher, table_path, *flags, *mode) for mode in modes]
        results = [parse_throughput(measurement, r"([\d.]+)/s, ") for measurement in measurements]
        return max(results, key=lambda result: result.median_rate)

    def measure_shape(self, description: str, gpu_batch_size: int, shape: dict[str, Any]) -> Iterator[Row]:
        """Measure the default recipe on a student of `shape`. No peer trains a looped student with Muon."""
        batch_size = gpu_batch_size if self.is_gpu_sized else self.batch_size
        step_count = 40 if self.is_gpu_sized else 2
        measured = self.train_student(batch_size, step_count, **({} if self.is_tiny else shape))
        yield build_row(f"stage two, {description}, batch {batch_size}, samples/s", measured)

    def compare_wide(self) -> Iterator[Row]:
        measured = self.train_student(self.batch_size, self.step_count // 3, recipe="paper")
        reference = self.train_open_clip_student(self.teacher)
        yield build_row("stage two, 3b4i and text, samples/s", measured, "open_clip_train", reference)

    def compare_narrow(self) -> Iterator[Row]:
        config = self.teacher_config | {
            "vision_cfg": self.teacher_config["vision_cfg"] | NARROW_VISION_CONFIG,
            "text_cfg": self.teacher_config["text_cfg"] | NARROW_TEXT_CONFIG,
        }
        student = f"1b{config['vision_cfg']['layers']}i" if self.is_tiny else "3b4i"
        shape = {"student": student, "width": 240, "text": "4b1i", "text_width": 128}
        measured = self.train_student(self.batch_size, self.step_count, recipe="paper", **shape)
        reference = self.train_open_clip_student(save_random_clip(self.directory / "narrow", config))
        yield build_row("stage two, width 240, samples/s", measured, "open_clip_train", reference)

    def compare_mini(self) -> Iterator[Row]:
        image_size = 32 if self.is_tiny else 160
        batch_size = self.batch_size if self.is_tiny else max(self.batch_size, 32)
        measured = self.train_student(
            batch_size, self.step_count, recipe="mini", precision="auto", image_size=image_size
        )
        arguments = (self.table_path, image_size, batch_size, self.worker_count, self.step_count + WARMUP_STEPS)
        reference = parse_throughput(self.run_reference("mini", *arguments))
        yield build_row("stage two, mini, samples/s", measured, "a plain fp32 loop", reference)

    def compare_extraction(self) -> Iterator[Row]:
        """Compare stage one. Each side is timed from the start of its workers to its last feature."""
        captions: dict[Path, Sequence[str]] = {}
        (self.directory / "photos").mkdir()
        repeat_count = GPU_IMAGE_REPEATS if self.is_gpu_sized else 1
        for index, record in enumerate(self.records * repeat_count):
            path = self.directory / f"photos/{index:06}.jpg"
            path.write_bytes(read_image_bytes(record.image))
            captions[path] = record.captions
        pairs = [(path, caption) for path in captions for caption in captions[path]]
        table_path = write_caption_table(self.directory / "captions.tsv", pairs)
        arguments = (table_path, self.teacher, self.batch_size, self.worker_count)
        reference = parse_throughput(self.run_reference("extract", *arguments), skip_count=0)
        measured = self.build_bank("captions", table_path, view_count=1)
        yield build_row("stage one with captions, images/s", measured, "a stock open_clip loop", reference)

    def measure_views(self) -> Iterator[Row]:
        view_count = GPU_VIEW_COUNT if self.is_gpu_sized else 4
        table_path = write_caption_table(self.directory / "images.tsv", [(record.image, "") for record in self.records])
        yield build_row(f"stage one with {view_count} views, views/s", self.build_bank("views", table_path, view_count))

    def compare_reads(self) -> Iterator[Row]:
        """Compare shuffled reads of pooled features with Zarr's API, at its best chunk size."""
        row_count = 2000 if self.is_tiny else 200_000
        rng = np.random.default_rng(0)
        bank = write_synthetic_bank(self.directory / "banks/rows", row_count, 512)
        features = bank.read_features("pooled", np.arange(row_count))

        def measure_reads(read_rows: Callable[[np.ndarray], object], batch_count: int) -> Throughput:
            rates = []
            for batches in rng.integers(row_count, size=(4, batch_count, 256)):
                start_time = time.perf_counter()
                for rows in batches:
                    read_rows(rows)
                rates.append(batches.size / (time.perf_counter() - start_time))
            return Throughput(rates[1:])  # the first round is a warm-up

        zarr_results = []
        for chunk_size in (16, 256, 4096):
            array_path = self.directory / f"{chunk_size}.zarr"
            array = zarr.create_array(array_path, data=features, chunks=(chunk_size, 512), compressors=None)
            zarr_results.append(measure_reads(array.oindex.__getitem__, 2))
        reference = max(zarr_results, key=lambda result: result.median_rate)
        measured = measure_reads(lambda rows: bank.read_features("pooled", rows), 100)
        yield build_row("shuffled reads, rows/s", measured, "zarr's oindex", reference)

    def compare_evaluation(self) -> Iterator[Row]:
        """Score the teacher on two sets in CLIP_benchmark's layout. The labels are arbitrary, as only time counts."""
        captions = ["\n".join(record.captions) for record in self.records]
        yield self.compare_scoring("retrieval", "txt", captions, {"dataset_type.txt": ["retrieval"]})
        labels = [str(index % CLASS_COUNT) for index in range(len(self.records))]
        templates = [template("{c}") for template in open_clip.OPENAI_IMAGENET_TEMPLATES[:TEMPLATE_COUNT]]
        metadata_files = {
            "classnames.txt": open_clip.IMAGENET_CLASSNAMES[:CLASS_COUNT],
            "zeroshot_classification_templates.txt": templates,
        }
        yield self.compare_scoring("classification", "cls", labels, metadata_files)

    def compare_scoring(
        self, task: str, extension: str, annotations: list[str], metadata_files: dict[str, Sequence[str]]
    ) -> Row:
        """Time whole commands on a WebDataset in which each image has one of `annotations`, as an `extension` file."""
        dataset_directory = self.directory / task
        (dataset_directory / "test").mkdir(parents=True)
        for name, lines in (metadata_files | {"test/nshards.txt": ["1"]}).items():
            (dataset_directory / name).write_text("\n".join(lines), encoding="utf-8")
        samples = (
            {"jpg": read_image_bytes(record.image), extension: annotation.encode()}
            for record, annotation in zip(self.records, annotations, strict=True)
        )
        write_shard(dataset_directory / "test/0.tar", samples)
        reference_arguments = (
            *("-m", "benchmarks.stock_evaluation", "eval", "--model", self.teacher, "--pretrained", ""),
            *("--dataset", "wds/own", "--dataset_root", dataset_directory, "--task", f"zeroshot_{task}"),
            *("--batch_size", self.batch_size, "--num_workers", 1, "--output", self.directory / f"{task}.json"),
            *(["--no_amp"] if self.device_context.precision == "fp32" else []),
        )
        arguments = ("score", self.teacher, dataset_directory, "--home", self.directory)
        measured = measure_command_rate(partial(run_loopclip, *arguments))
        reference = measure_command_rate(partial(run_python, *reference_arguments))
        return build_row(f"zero-shot {task}, commands/s", measured, "clip_benchmark", reference)

    def compare_startup(self) -> Iterator[Row]:
        """Compare commands that need no torch with importing it. The query reads 1,000 ledgers of 50 training rows."""
        flags = ("--name", "one", "--steps", 50, "--width", 64, "--image-size", 32)
        run_loopclip("distill", "--bank", self.bank_name, *flags, *self.common_flags)
        ledger_text = (self.directory / "ledgers/one.jsonl").read_text(encoding="utf-8")
        ledgers_directory = self.directory / "copied-ledgers"
        ledgers_directory.mkdir()
        for index in range(10 if self.is_tiny else 1000):
            renamed_text = ledger_text.replace('"one"', json.dumps(f"run{index}"))
            (ledgers_directory / f"{index}.jsonl").write_text(renamed_text, encoding="utf-8")
        repeat_count = 1 if self.is_tiny else 5
        reference = measure_command_rate(partial(run_python, "-c", "import torch"), repeat_count)
        query = "SELECT arm, avg(agree_cos) FROM final GROUP BY arm"
        commands: dict[str, list[object]] = {
            "--help": ["--help"],
            "bank info": ["bank", "info", "--bank", self.bank_name, "--home", self.directory],
            "ledger sql": ["ledger", "sql", query, "--ledgers", ledgers_directory],
        }
        for name, arguments in commands.items():
            measured = measure_command_rate(partial(run_loopclip, *arguments), repeat_count)
            yield build_row(f"{name}, commands/s", measured, "importing torch", reference)


COMPARISONS: dict[str, Callable[[SpeedBenchmark], Iterator[Row]]] = {
    "default": lambda benchmark: benchmark.measure_shape("the default student", 128, {}),
    "old-default": lambda benchmark: benchmark.measure_shape("0.3.0's default shape", 32, OLD_DEFAULT_SHAPE),
    "old-small": lambda benchmark: benchmark.measure_shape("0.3.0's --speedup 16 shape", 256, OLD_SMALL_SHAPE),
    "wide": SpeedBenchmark.compare_wide,
    "narrow": SpeedBenchmark.compare_narrow,
    "mini": SpeedBenchmark.compare_mini,
    "extract": SpeedBenchmark.compare_extraction,
    "views": SpeedBenchmark.measure_views,
    "reads": SpeedBenchmark.compare_reads,
    "evaluation": SpeedBenchmark.compare_evaluation,
    "startup": SpeedBenchmark.compare_startup,
}


def main(
    data: Annotated[
        Path | None, typer.Option(help="Use this caption table of photographs. Default: a tiny synthetic check.")
    ] = None,
    rows: Annotated[str, typer.Option(help="Run these comparisons, separated by commas.")] = ",".join(COMPARISONS),
    deterministic: Annotated[bool, typer.Option(help="Train with deterministic kernels.")] = True,
    compile: Annotated[bool, typer.Option(help="Train with compiled blocks, as a long run does.")] = True,
    format: FormatOption = PrintFormat.table,
) -> None:
    results = []
    with tempfile.TemporaryDirectory() as directory:
        benchmark = SpeedBenchmark(Path(directory), data, deterministic, compile)
        log_info(
            f"{benchmark.device_context.describe_hardware()}, {benchmark.device_context.precision}, "
            f"torch {torch.__version__}, open_clip {open_clip.__version__}"
        )
        for name in rows.split(","):
            for row in COMPARISONS[name](benchmark):
                comparison = f", or {row['ratio']:.2f} × {row['against']}" if row["against"] else ""
                log_info(f"{row['work']}: {row['ours']:,.5g}{comparison}")
                results.append(row)
    print_rows(results, format)
    if data is None:
        log_info("These figures are of a tiny model on synthetic scenes, and say nothing about speed.")


if __name__ == "__main__":
    typer.run(main)
