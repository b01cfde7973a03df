"""A source is replaced only by what is at its own path, or with --replace. All images are synthetic."""

import json
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import loopclip
from loopclip import SourceOptions, UserError
from loopclip.bank.store.reader import Bank
from tests.bank.synthetic_sources import (
    add_to_bank,
    count_samples,
    count_teacher_inputs,
    encode_image,
    select_values,
    write_images,
)


@pytest.mark.parametrize("other_seeds", [range(100, 110), range(10)], ids=["other images", "subset"])
def test_same_name_at_another_path_removes_nothing(build, tmp_path, other_seeds):
    bank = build(tmp_path, data=write_images(tmp_path / "book1/pages", range(30)), name="books")
    expected_keys = set(select_values(bank, "SELECT key FROM samples"))
    other_directory = write_images(tmp_path / "book2/pages", other_seeds)
    with pytest.raises(UserError, match="--replace pages"):
        build(tmp_path, data=other_directory, name="books")
    bank = add_to_bank(bank, data=other_directory)
    assert expected_keys < set(select_values(bank, "SELECT key FROM samples"))
    assert sum(bank.revision.splits.values()) == len({*range(30), *other_seeds})


def test_unnamed_build_updates_only_the_bank_of_its_own_path(build, tmp_path):
    first_bank = build(tmp_path, data=write_images(tmp_path / "a/photos", range(20)))
    assert build(tmp_path, data=write_images(tmp_path / "b/photos", range(15))).root != first_bank.root
    updated_bank = build(tmp_path, data=write_images(tmp_path / "a/photos", range(100, 120)))
    assert (updated_bank.root, updated_bank.revision_number, count_samples(updated_bank)) == (first_bank.root, 2, 20)


def test_moved_source_adds_nothing_and_frees_its_old_path(build, tmp_path, monkeypatch):
    bank = build(tmp_path, data=write_images(tmp_path / "photos", range(20)))
    counts = count_teacher_inputs(monkeypatch)
    new_directory = shutil.move(tmp_path / "photos", tmp_path / "archive")
    assert add_to_bank(bank, data=new_directory).content_hash == bank.content_hash
    assert counts["images"] == 0
    assert count_samples(add_to_bank(bank, data=write_images(tmp_path / "photos", range(50, 55)))) == 25
    (tmp_path / "archive/000.png").unlink()
    (tmp_path / "link").symlink_to(new_directory)
    monkeypatch.chdir(tmp_path)
    assert count_samples(add_to_bank(bank, data="./link/")) == 24
    assert counts["images"] == 5


def test_replace_follows_a_moved_and_edited_data_set(build, tmp_path, monkeypatch):
    write_images(tmp_path / "v1/train", range(20))
    write_images(tmp_path / "v1/test", range(50, 55))
    bank = build(tmp_path, data=tmp_path / "v1")
    shutil.move(tmp_path / "v1", tmp_path / "v2")
    (tmp_path / "v2/train/000.png").unlink()
    (tmp_path / "v2/test/000.png").unlink()
    counts = count_teacher_inputs(monkeypatch)
    for _ in range(2):
        bank = add_to_bank(bank, data=tmp_path / "v2", replace="v1/train")
        assert (bank.revision_number, count_samples(bank), bank.revision.splits["v1-test"]) == (2, 23, 4)
        assert counts["images"] == 0
    with pytest.raises(UserError, match="Its sources are: v2/train, v2/test"):
        add_to_bank(bank, data=tmp_path / "v2", replace="v3")
    with pytest.raises(UserError, match="exactly one source, as --eval v1-test=SRC"):
        add_to_bank(bank, data=tmp_path / "v2", replace="v1-test")
    evals = {"v1-test": write_images(tmp_path / "other", range(70, 77))}
    assert add_to_bank(bank, evals=evals, replace="v1-test").revision.splits["v1-test"] == 7


def test_data_sets_of_one_name_keep_their_own_test_splits(build, tmp_path):
    for year, first_seed in (("2023", 0), ("2024", 100)):
        write_images(tmp_path / year / "shop/train", range(first_seed, first_seed + 10))
        write_images(tmp_path / year / "shop/test", range(first_seed + 10, first_seed + 13))
    bank = add_to_bank(build(tmp_path, data=tmp_path / "2023/shop"), data=tmp_path / "2024/shop")
    write_images(tmp_path / "2024/shop/test", [200], first_index=3)
    splits = add_to_bank(bank, data=tmp_path / "2024/shop").revision.splits
    assert (splits["shop-test"], splits["shop-test+"], splits["train"] + splits["holdout"]) == (3, 4, 20)


@pytest.mark.parametrize("command", ["add", "build", "add after move"])
def test_source_is_read_with_its_stored_options(build, tmp_path, command):
    directory = tmp_path / "pets"
    write_images(directory / "0", range(5))
    write_images(directory / "1", range(5, 10))
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    (tmp_path / "prompts.txt").write_text("my {c}\n")
    options = SourceOptions(class_names=tmp_path / "names.txt", prompts=tmp_path / "prompts.txt")
    bank = build(tmp_path, data=directory, name="pets", options=options)
    (tmp_path / "names.txt").write_text("car\nbus\n")
    (tmp_path / "prompts.txt").unlink()
    if command == "add after move":
        directory = shutil.move(directory, tmp_path / "animals")
        assert add_to_bank(bank, data=directory).revision_number == 1
    write_images(directory / "1", [99], first_index=5)
    if command == "build":
        bank = build(tmp_path, data=directory, name="pets", options=None)
    else:
        bank = add_to_bank(bank, data=directory)
    assert select_values(bank, "SELECT label FROM samples ORDER BY 1") == ["cat"] * 5 + ["dog"] * 6
    assert bank.read_split_classes("holdout").prompts == [["my cat"], ["my dog"]]
    bank = add_to_bank(bank, data=directory, options=SourceOptions(class_names=tmp_path / "names.txt"))
    assert bank.read_split_classes("holdout").prompts == [["my car"], ["my bus"]]


def test_class_names_supersede_later_bare_labels(build, tmp_path):
    write_images(tmp_path / "pets/0", range(5))
    write_images(tmp_path / "pets/1", range(5, 10))
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    options = SourceOptions(class_names=tmp_path / "names.txt", prompts=tmp_path / "prompts.txt")
    (tmp_path / "prompts.txt").write_text("my {c}\n")
    bank = build(tmp_path, data=tmp_path / "pets", options=options)
    directory = shutil.move(tmp_path / "pets", tmp_path / "animals")
    write_images(directory / "1", [99], first_index=5)
    query = "SELECT label FROM samples ANTI JOIN excluded USING (key) ORDER BY 1"
    bank = add_to_bank(bank, data=directory)
    assert select_values(bank, query) == ["1"] + ["cat"] * 5 + ["dog"] * 5

    (tmp_path / "names.txt").write_text("car\nbus\n")
    bank = add_to_bank(bank, data=directory, options=options)
    assert select_values(bank, query) == ["bus"] * 6 + ["car"] * 5


def test_deleting_first_parquet_rows_does_not_grow_the_holdout(build, tmp_path):
    path = tmp_path / "rows.parquet"
    images = [encode_image(seed) for seed in range(80)]
    pq.write_table(pa.table({"image": images}), path)
    bank = build(tmp_path, data=path)
    expected = set(bank.read_encoded_images(bank.get_split_rows("holdout")))
    for deleted_count in (1, 2):
        pq.write_table(pa.table({"image": images[deleted_count:]}), path)
        bank = add_to_bank(bank, data=path)
        actual = set(bank.read_encoded_images(bank.get_split_rows("holdout")))
        assert actual == expected.intersection(images[deleted_count:])


def test_limit_keeps_its_sample_when_the_source_changes(build, contents, tmp_path):
    directory = write_images(tmp_path / "photos", range(40))
    bank = build(tmp_path, data=directory, limit=10)
    removed_key, edited_key, *other_keys = select_values(bank, "SELECT key FROM samples")
    (tmp_path / removed_key).unlink()
    write_images(directory, range(40, 45), first_index=40)
    bank = build(tmp_path, data=directory, limit=10)
    keys = set(select_values(bank, "SELECT key FROM samples"))
    assert len(keys) == 10 and {edited_key, *other_keys} < keys

    expected_files = contents(bank.root)
    next(bank.root.glob("*/part-001-*/pixels/c*")).unlink()
    assert contents(build(tmp_path, data=directory, limit=10).root) == expected_files
    (tmp_path / edited_key).write_bytes(encode_image(99))
    bank = build(tmp_path, data=directory, limit=10)
    assert encode_image(99) in bank.read_encoded_images(bank.get_source_rows(bank.source_ids[0]))


@pytest.fixture(scope="module")
def extracted_format_2_workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_2")
    with tarfile.open(Path(__file__).parents[1] / "released/workspace_format_2.tar.xz") as archive:
        prefixes = ("workspace/banks/siglip", "workspace/scenes", "workspace/prompts.txt")
        archive.extractall(directory, [member for member in archive if member.name.startswith(prefixes)], filter="data")
    return directory / "workspace"


@pytest.fixture
def format_2_bank(extracted_format_2_workspace, tmp_path):
    """The bank `siglip` as release 0.3.0 wrote it, beside its source `scenes`."""
    return Bank(shutil.copytree(extracted_format_2_workspace, tmp_path / "workspace") / "banks/siglip")


@pytest.mark.parametrize("change", ["caption", "deletion", "deletion after upgrade", "deletion with replace"])
def test_format_2_source_is_replaced_only_if_that_is_safe_or_requested(format_2_bank, tmp_path, change):
    assert json.loads((format_2_bank.root / "manifest.json").read_text())["format_version"] == 2
    directory = tmp_path / "workspace/scenes"
    options = SourceOptions(prompts=tmp_path / "workspace/prompts.txt")
    if change == "deletion after upgrade":
        assert add_to_bank(format_2_bank, data=directory, options=options).content_hash == format_2_bank.content_hash
    header, *lines = (directory / "train.csv").read_text().splitlines(keepends=True)
    if change == "caption":
        with pytest.raises(UserError, match="would remove class names or captions"):
            add_to_bank(format_2_bank, data=directory, options=SourceOptions(caption_column="none"))
        metadata = format_2_bank.read_metadata(format_2_bank.get_split_rows("train"))
        caption = format_2_bank.read_caption_texts(metadata.first_caption)[0]
        (directory / "train.csv").write_text(header + "".join(lines).replace(caption, "corrected"))
    else:
        (directory / "train.csv").write_text(header + "".join(lines[:-10]))
    replaced_name = "scenes/train.csv" if change == "deletion with replace" else None
    bank = add_to_bank(format_2_bank, data=directory, options=options, replace=replaced_name)
    unique_count = select_values(bank, "SELECT count(DISTINCT content_hash) FROM samples")[0]
    expected = {"caption": (2, 140), "deletion": (3, 140)}.get(change, (2, 130))
    assert (len(bank.sources), unique_count) == expected
    assert ("corrected" in select_values(bank, "SELECT text FROM captions")) == (change == "caption")
    assert loopclip.verify_bank(bank=bank) == []
