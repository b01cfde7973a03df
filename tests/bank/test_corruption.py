"""Corrupt files are detected, reported, never read, and repaired. Parallel jobs build the same bank as one job."""

import random

import pytest

import loopclip
from loopclip import UserError
from loopclip.bank.store.reader import Bank
from loopclip.bank.write import tasks
from loopclip.bank.write.commit import JobShard, lock_job_shard
from loopclip.runtime.errors import CorruptDataError

BUILD_SETTINGS = {"name": "scenes", "views": 2, "tokens": "grid:2"}


def flip_random_bit(path, rng):
    data = bytearray(path.read_bytes())
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def test_verify_bank_reports_flipped_bit_or_missing_file(bank_copy):
    rng = random.Random(0)
    for path in sorted(path for path in bank_copy.rglob("*") if path.is_file()):
        original_bytes = path.read_bytes()
        flip_random_bit(path, rng) if rng.random() < 0.7 else path.unlink()
        assert [row["file"] for row in loopclip.verify_bank(bank=bank_copy)] == [path.relative_to(bank_copy).as_posix()]
        path.write_bytes(original_bytes)
    assert loopclip.verify_bank(bank=bank_copy) == []


@pytest.mark.parametrize(
    "pattern",
    [
        "manifest.json",
        "manifest.spare.json",
        "teacher/*.safetensors",
        "samples/*",
        "captions/part-001*",
        "*/part-000-*/pixels/c.0",
        "*/prompts-0/pooled/c*",
        "*/part-000-*/zarr.json",
        "features.zarr/zarr.json",
    ],
)
def test_rebuild_repairs_only_corrupt_part(bank_copy, bank, build, contents, tmp_path, pattern):
    path = next(bank_copy.glob(pattern))
    flip_random_bit(path, random.Random(pattern))
    corrupt_parts = {row["part"] for row in loopclip.verify_bank(bank=bank_copy)}
    intact_paths = {bank_copy / file for part in bank.parts if part.name not in corrupt_parts for file in part.files}
    modification_times = {file: file.stat().st_mtime_ns for file in intact_paths}
    build(tmp_path, **BUILD_SETTINGS)
    assert contents(bank_copy) == contents(bank.root)
    assert modification_times == {file: file.stat().st_mtime_ns for file in intact_paths}


def test_add_to_bank_repairs_added_views(bank_copy, contents):
    loopclip.add_to_bank(bank=bank_copy, views=3, device="cpu", precision="fp32")
    original_files = contents(bank_copy)
    next(bank_copy.glob("*/*/view2_pooled/c*")).unlink()
    loopclip.add_to_bank(bank=bank_copy, views=3, device="cpu", precision="fp32")
    assert contents(bank_copy) == original_files


@pytest.mark.parametrize("array", ["pixels", "view0_pooled", "index", "view0_params"])
def test_training_rejects_zeroed_array(bank_copy, train, array):
    path = next(bank_copy.glob(f"*/part-000-*/{array}/c*"))
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(CorruptDataError, match="checksum"):
        train(bank=bank_copy)


def test_jobs_in_any_order_build_same_bank(build, contents, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "SMALL_PART_SIZE", 16)
    results = [build(tmp_path / "jobs", job=f"{job_index}/3") for job_index in (2, 0, 1)]
    assert results[:2] == [None, None]
    assert contents(results[2].root) == contents(build(tmp_path / "alone").root)


def test_job_shards_cover_every_part_once():
    rng = random.Random(0)
    for _ in range(200):
        sizes = [rng.choice([0, 1, 512, 8192]) for _ in range(rng.randint(1, 30))]
        job_count = rng.randint(1, 40)
        assert [
            part_index
            for job_index in range(job_count)
            for part_index in JobShard(job_index, job_count).select_task_indices(sizes)
        ] == list(range(len(sizes)))
        first_shard = JobShard(rng.randrange(job_count), job_count)
        second_shard = JobShard(rng.randrange(3), 3)
        assert first_shard.overlaps(second_shard) or not set(first_shard.select_task_indices(sizes)) & set(
            second_shard.select_task_indices(sizes)
        )


def test_add_to_bank_rejects_second_writer(bank_copy):
    with lock_job_shard(bank_copy, "another", JobShard()), pytest.raises(UserError, match="Another process"):
        loopclip.add_to_bank(bank=bank_copy, views=3, device="cpu")
    assert Bank(bank_copy).revision_number == 1
