"""Total time to reach a zero-shot score, against open_clip's distillation: python -m benchmarks.race DATA

DATA has labeled `train` and `test` splits. open_clip needs captions, so it gets each image's class name, which
loopclip never sees. Its student is a standard ViT of the same GMACs, with random weights and the teacher's text tower.
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import open_clip
import torch
from safetensors.torch import save_file
from typer import Option, run

from benchmarks.measure import run_loopclip
from benchmarks.open_clip_trainer import train_with_open_clip, write_caption_table
from loopclip.bank.sources import SourceOptions, open_splits
from loopclip.bank.store.manifest import HOLDOUT
from loopclip.bank.store.reader import Bank, open_bank
from loopclip.bank.teachers.base import run_and_count_gmacs
from loopclip.bank.teachers.custom_weights import load_custom_weights
from loopclip.bank.teachers.loading import TEACHER_DIRECTORY, load_bank_teacher
from loopclip.bank.teachers.open_clip_teacher import OpenClipTeacher
from loopclip.evals.embedder import Embedder
from loopclip.evals.harness import EvalSet
from loopclip.ledgers.query import ledger_sql
from loopclip.runtime.console import log_info, print_rows
from loopclip.runtime.device import create_device_context

CHECKPOINT_COUNT = 10
WARMUP_FRACTION = 0.05
HEAD_DIM = 64


def create_reference_student(bank: Bank, target_gmacs: float, output_directory: Path) -> torch.nn.Module:
    """Create open_clip's student, with about `target_gmacs`, and save it in `output_directory`.

    open_clip gives teacher and student the same pixels, so the student keeps the teacher's input size and is narrower.
    """
    teacher = load_bank_teacher(bank)
    assert isinstance(teacher, OpenClipTeacher)
    image_size = bank.teacher.preprocess.size
    patch_size = image_size // bank.teacher.patches_per_side

    def get_vision_config(width: int) -> dict[str, int]:
        return {"image_size": image_size, "patch_size": patch_size, "layers": bank.teacher.depth, "width": width}

    def build_tower(width: int) -> torch.nn.Module:
        return open_clip.model._build_vision_tower(bank.teacher.embed_dim, get_vision_config(width))

    def compute_gmacs_error(width: int) -> float:
        _, gmacs = run_and_count_gmacs(build_tower(width), torch.zeros(1, 3, image_size, image_size))
        return abs(gmacs - target_gmacs)

    width = min(range(HEAD_DIM, bank.teacher.width + HEAD_DIM, HEAD_DIM), key=compute_gmacs_error)
    error = compute_gmacs_error(width)
    log_info(f"open_clip's student is {width} wide, and within {error:.2f} of loopclip's {target_gmacs:.2f} GMACs.")
    teacher.config["vision_cfg"] = get_vision_config(width)
    teacher.model.visual = build_tower(width)
    output_directory.mkdir()
    teacher.save_config(output_directory)
    save_file(teacher.model.state_dict(), output_directory / teacher.weights_filename)
    return open_clip.create_model(f"local-dir:{output_directory}")


def train_and_score_reference(
    bank: Bank, eval_set: EvalSet, gmacs: float, pairs: list[tuple[object, str]], batch_size: int, directory: Path
) -> Iterator[tuple[float, float]]:
    """Train open_clip's student on `pairs`. Yields each checkpoint's training seconds and zero-shot accuracy."""
    device_context = create_device_context()
    model = create_reference_student(bank, gmacs, directory / "vit")
    warmup_steps = round(WARMUP_FRACTION * CHECKPOINT_COUNT * len(pairs) / batch_size)
    start_time = time.time()
    train_with_open_clip(
        f"local-dir:{directory / 'vit'}",
        f"local-dir:{bank.root / TEACHER_DIRECTORY}",
        write_caption_table(directory / "pairs.tsv", pairs),
        *("--batch-size", batch_size, "--epochs", CHECKPOINT_COUNT, "--warmup", warmup_steps),
        *("--lock-text", "--name", "reference"),
    )
    embedder = Embedder(model.eval().to(device_context.device), bank.teacher.preprocess, device_context)
    for epoch in range(1, CHECKPOINT_COUNT + 1):
        checkpoint_path = directory / f"logs/reference/checkpoints/epoch_{epoch}.pt"
        load_custom_weights(model, checkpoint_path)
        yield checkpoint_path.stat().st_mtime - start_time, eval_set.score(eval_set.embed(embedder))["zero_shot"] or 0


def main(
    data: str,
    teacher: str = "siglip",
    passes: Annotated[int, Option(min=CHECKPOINT_COUNT, help="Train open_clip's student for this many epochs.")] = 200,
    batch_size: Annotated[int, Option(help="Train open_clip's student with this batch size.")] = 256,
) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        common_flags = ("--devices", 1, "--home", directory)
        build_seconds = run_loopclip("bank", "build", "--teacher", teacher, "--data", data, *common_flags).seconds
        train_seconds = run_loopclip("distill", "--name", "student", *common_flags).seconds
        bank = open_bank(None, directory)
        eval_set = EvalSet(bank, next(split for split in bank.eval_splits if split != HOLDOUT))
        final_row = next(row for row in ledger_sql("FROM final", home=directory) if row["dataset"] == eval_set.name)
        target_score = final_row["zero_shot"]
        log_info(
            f"loopclip reached {target_score:.3f} on {eval_set.name}, "
            f"in {build_seconds:.0f} s for the bank and {train_seconds:.0f} s more."
        )

        source = open_splits(data, SourceOptions())["train"]
        pairs: list[tuple[object, str]] = [
            (record.image, f"a photo of a {source.classes[record.label]}.")
            for record in source.iterate_records()
            if record.label is not None
        ]
        pairs *= passes // CHECKPOINT_COUNT
        curve = list(train_and_score_reference(bank, eval_set, final_row["vision_gmacs"], pairs, batch_size, directory))
    total_seconds = build_seconds + train_seconds
    rows = [{"seconds": seconds, "zero_shot": score, "times_ours": seconds / total_seconds} for seconds, score in curve]
    print_rows(rows)
    first_match = next((row for row in rows if row["zero_shot"] >= target_score), None)
    if first_match:
        log_info(f"open_clip reached that score in {first_match['times_ours']:.1f} times as long.")
    else:
        log_info(f"open_clip had not reached that score after {rows[-1]['times_ours']:.1f} times as long.")


if __name__ == "__main__":
    run(main)
