"""The size of a bank's hold-out."""

import numpy as np
import pytest
from PIL import Image

import loopclip
from loopclip.bank.write.holdout import count_images_to_hold_out


@pytest.mark.parametrize(
    ("image_count", "expected_in_format_2", "expected"),
    [(120, 6, 6), (149, 8, 8), (150, 8, 30), (600, 30, 120), (3000, 150, 200), (8000, 400, 400), (10**6, 2000, 2000)],
)
def test_holdout_has_minimum_size_from_format_3(image_count, expected_in_format_2, expected):
    assert count_images_to_hold_out(2, image_count) == expected_in_format_2
    assert count_images_to_hold_out(3, image_count) == expected


@pytest.mark.parametrize(("added_count", "held_count", "expected"), [(100, 50, 20), (1000, 50, 150), (500, 200, 0)])
def test_holdout_takes_at_most_a_fifth_of_added_images(added_count, held_count, expected):
    assert count_images_to_hold_out(3, added_count, existing_count=1000, held_count=held_count) == expected


def test_holdout_keeps_its_rows_after_add(build, tmp_path):
    rng = np.random.default_rng(0)
    for name, image_count in (("first", 160), ("second", 40)):
        (tmp_path / name).mkdir()
        for index in range(image_count):
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(tmp_path / name / f"{name}{index}.png")
    bank = build(tmp_path, data=tmp_path / "first")
    extended = loopclip.add_to_bank(bank=bank.root, data=tmp_path / "second", device="cpu")
    initial_rows = set(bank.get_split_rows("holdout"))
    extended_rows = set(extended.get_split_rows("holdout"))
    assert (len(initial_rows), len(extended_rows)) == (32, 40)
    assert initial_rows < extended_rows
