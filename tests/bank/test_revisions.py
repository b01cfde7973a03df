"""Revisions that follow edits of a source, reverts, and banks of format 1. All images are synthetic."""

import json
import random
import shutil
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import loopclip
from loopclip import UserError
from loopclip.bank.images import compute_content_hash
from loopclip.bank.perceptual_hash import compute_perceptual_hash, load_perceptual_hashes
from loopclip.bank.query import select_training_rows
from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.encoder import TeacherEncoder
from loopclip.bank.write import tasks
from loopclip.bank.write.extractor import Extractor
from tests.bank.synthetic_sources import DEVICE_OPTIONS, add_to_bank


def create_image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)).resize((40, 40))


def create_records(seeds):
    """Return the image seed, label and caption for each of `seeds`, by file name."""
    return {f"{seed:04}.bmp": (seed, ["cat", "dog"][seed % 2], f"photo {seed}") for seed in seeds}


def write_table(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, (seed, _, _) in records.items():
        create_image(seed).save(path.parent / name)
    lines = [f"{name},{label},{caption},shop {seed % 3}\n" for name, (seed, label, caption) in sorted(records.items())]
    path.write_text("image,label,caption,origin\n" + "".join(lines))
    return path


def select_rows(bank, query):
    return [tuple(row.values()) for row in loopclip.bank_sql(query, bank=bank.root)]


def get_holdout_filenames(bank):
    """Return the file names in the hold-out, after checking that SQL and the row lists agree on it."""
    holdout_rows = bank.get_split_rows("holdout").tolist()
    samples = select_rows(bank, "SELECT row, parse_filename(key) FROM samples WHERE split = 'holdout' ORDER BY row")
    assert [row for row, _ in samples] == holdout_rows
    assert not set(holdout_rows) & set(bank.get_split_rows("train"))
    return {filename for _, filename in samples}


def take_snapshot(bank):
    """Return the metadata and features that `bank` gives training and SQL, by key, whichever rows are held out."""
    samples = select_rows(bank, "SELECT row, key, label, origin, content_hash FROM samples ORDER BY key")
    keys = {sample[0]: sample[1] for sample in samples}
    rows = np.array(sorted([*bank.get_split_rows("train"), *bank.get_split_rows("holdout")], key=keys.get))
    row_metadata = bank.read_metadata(rows)
    caption_indices, _ = row_metadata.list_captions()
    classes = bank.read_split_classes("holdout")
    count_query = "SELECT (SELECT count(*) FROM image_embeddings), count(*) FROM caption_embeddings"
    metadata = {
        "rows": ([keys[row] for row in rows], row_metadata.content_hash.tolist(), row_metadata.label.tolist()),
        "texts": (bank.read_caption_texts(caption_indices), classes.prompts),
        "samples": [sample[1:] for sample in samples],
        "tables": [select_rows(bank, f"FROM {table} ORDER BY ALL") for table in ("captions", "views", "skipped")],
        "embedding_counts": select_rows(bank, count_query),
        "caption_count": loopclip.bank_info(bank=bank.root)["captions"],
    }
    view_indices = range(bank.revision.views)
    features = [bank.read_features(kind, rows, index) for kind in ("pooled", "layers") for index in view_indices]
    features += [bank.read_caption_features(caption_indices), classes.features]
    return metadata, np.concatenate([array.ravel() for array in features])


def assert_same_snapshot(actual, expected):
    assert actual[0] == expected[0]
    assert np.allclose(actual[1], expected[1], atol=5e-3, rtol=5e-3)


@pytest.fixture
def teacher_inputs(monkeypatch):
    """The number of images, and the texts, that the teacher embeds."""
    inputs = {"images": 0, "texts": []}
    submit_crops = TeacherEncoder.submit_crops
    create_text_step = Extractor.create_text_step

    def count_images(encoder, crops, *arguments):
        inputs["images"] += len(crops)
        return submit_crops(encoder, crops, *arguments)

    def record_texts(extractor, texts, *arguments):
        inputs["texts"] += texts
        return create_text_step(extractor, texts, *arguments)

    monkeypatch.setattr(TeacherEncoder, "submit_crops", count_images)
    monkeypatch.setattr(Extractor, "create_text_step", record_texts)
    return inputs


def test_random_edits_match_fresh_build(build, contents, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "SMALL_PART_SIZE", 24)
    rng = random.Random(0)
    records = create_records([*range(0, 56, 2), 1])
    table = write_table(tmp_path / "shop/t.csv", records)
    (tmp_path / "prompts.txt").write_text("a {c}\na drawing of a {c}\n")
    options = loopclip.SourceOptions(prompts=tmp_path / "prompts.txt")
    bank = build(tmp_path, data=table, name="a", views=2)
    history = [(bank.content_hash, take_snapshot(bank))]
    holdout_names = get_holdout_filenames(bank)
    for step in range(1, 4):
        removed, renamed, edited, relabeled, recaptioned = rng.sample(sorted(records), 5)
        del records[removed]
        records[f"moved{step}.bmp"] = records.pop(renamed)
        records[edited] = (500 + step, *records[edited][1:])
        records[relabeled] = (records[relabeled][0], f"ant{step}", records[relabeled][2])
        records[recaptioned] = (*records[recaptioned][:2], f"corrected {step}")
        records |= create_records(range(2 * step + 1, 56, 14))
        write_table(table, records)
        if step % 2:
            bank = add_to_bank(bank, data=table, options=options)
        else:
            bank = build(tmp_path, data=table, name="a", views=2)
        snapshot = take_snapshot(bank)
        history.append((bank.content_hash, snapshot))
        assert_same_snapshot(snapshot, take_snapshot(build(tmp_path, data=table, name=f"fresh{step}", views=2)))
        remaining_holdout_names = holdout_names & records.keys()
        holdout_names = get_holdout_filenames(bank)
        assert remaining_holdout_names <= holdout_names
        assert bank.revision_number == step + 1

    expected_files = contents(bank.root)
    for pattern in ("*/part-003-000000/view1_pooled/c*", "*/part-003-000001/kept/c*", "retired/revision-3.*"):
        next(bank.root.glob(pattern)).unlink()
    assert build(tmp_path, data=table, name="a", views=2).revision_number == 4
    assert contents(bank.root) == expected_files
    for revision_number, (content_hash, snapshot) in enumerate(history, 1):
        assert Bank(bank.root, revision_number).content_hash == content_hash
        assert_same_snapshot(take_snapshot(loopclip.revert_bank(revision_number, bank=bank.root)), snapshot)


@pytest.mark.parametrize("command", ["add", "named build", "unnamed build", "replace"])
def test_update_embeds_only_new_images_and_texts(build, tmp_path, teacher_inputs, command):
    name = "a" if command == "named build" else None
    records = create_records(range(40))
    initial = build(tmp_path, data=write_table(tmp_path / "shop/t.csv", records), name=name)
    records |= create_records([99]) | {"0003.bmp": (3, "dog", "corrected"), "0004.bmp": (77, "cat", "photo 4")}
    table = write_table(tmp_path / ("shop/fixed.csv" if command == "replace" else "shop/t.csv"), records)
    teacher_inputs.update(images=0, texts=[])
    if command in ("add", "replace"):
        bank = add_to_bank(initial, data=table, replace="shop/t.csv" if command == "replace" else None)
    else:
        bank = build(tmp_path, data=table, name=name)
    assert teacher_inputs == {"images": 2, "texts": ["corrected", "photo 99"]}
    assert (bank.root, bank.revision_number, len(bank.sources)) == (initial.root, 2, 1)
    assert select_rows(bank, "SELECT count(*), count(*) FILTER (text = 'photo 3') FROM captions") == [(41, 0)]
    assert bank.parts[-3].rows == (41 if command == "replace" else 3)
    if command == "replace":  # a repair repeats the build command, which must not undo the correction
        write_table(tmp_path / "shop/t.csv", create_records(range(40)))
        assert build(tmp_path, data=tmp_path / "shop/t.csv").revision_number == 2


def test_holdout_keeps_renamed_and_edited_images(build, tmp_path):
    records = create_records(range(40))
    bank = build(tmp_path, data=write_table(tmp_path / "t.csv", records))
    renamed, edited = sorted(get_holdout_filenames(bank))
    records["renamed.bmp"] = records.pop(renamed)
    records[edited] = (99, "cat", "edited")
    bank = add_to_bank(bank, data=write_table(tmp_path / "t.csv", records))
    assert get_holdout_filenames(bank) == {edited, "renamed.bmp"}


def test_holdout_is_redrawn_after_its_images_are_removed(build, train, contents, tmp_path):
    records = create_records(range(42))
    table = write_table(tmp_path / "shop/t.csv", records)
    initial = build(tmp_path, data=table, name="a")
    parent_run = train(bank=initial, steps=1)
    initial_names = get_holdout_filenames(initial)
    records = {name: record for name, record in records.items() if name not in initial_names}
    bank = build(tmp_path, data=write_table(table, records), name="a")
    redrawn_names = get_holdout_filenames(bank)
    assert bank.revision.splits == {"train": 37, "holdout": 2}
    assert train(bank=bank, init=parent_run, steps=1).scores == []  # the parent trained on the new hold-out

    renamed, unchanged = sorted(redrawn_names)
    records["renamed.bmp"] = records.pop(renamed)
    bank = build(tmp_path, data=write_table(table, records | create_records([50])), name="a")
    assert get_holdout_filenames(bank) == {"renamed.bmp", unchanged}
    expected_files = contents(bank.root)
    next(bank.root.glob("*/revision-2/rows_1/c*")).unlink()
    assert contents(build(tmp_path, data=table, name="a").root) == expected_files
    assert get_holdout_filenames(loopclip.revert_bank(1, bank=bank)) == initial_names
    assert get_holdout_filenames(loopclip.revert_bank(2, bank=bank)) == redrawn_names


@pytest.mark.parametrize("has_embedded_images", [True, False])
def test_dead_links_are_listed_in_skipped(build, contents, tmp_path, has_embedded_images):
    write_table(tmp_path / "shop/t.csv", create_records(range(3)))
    images = [path.read_bytes() if has_embedded_images else path.name for path in sorted(tmp_path.glob("shop/*.bmp"))]

    def build_with_dead_links(link_count):
        rows = [{"image": image, "status": "success", "url": None} for image in images]
        rows += [{"status": "failed_to_download", "url": f"link {index}"} for index in range(link_count)]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "shop/0.parquet")
        return build(tmp_path, data=tmp_path / "shop/0.parquet", name="a")

    bank = build_with_dead_links(5)
    expected_reasons = [(f"dead link: link {index}",) for index in range(5)]
    assert select_rows(bank, "SELECT reason FROM skipped ORDER BY key") == expected_reasons
    assert select_rows(bank, "SELECT count(*) FROM samples") == [(3,)]
    assert loopclip.bank_info(bank=bank)["skipped"] == 5
    expected_files = contents(bank.root)
    (bank.root / "skipped/dead-links-0.parquet").unlink()
    assert contents(build_with_dead_links(5).root) == expected_files
    images.pop()
    assert select_rows(build_with_dead_links(2), "SELECT count(*) FROM skipped") == [(2,)]


def test_other_images_with_known_source_name_replace_nothing(build, tmp_path):
    records = create_records(range(30))
    bank = build(tmp_path, data=write_table(tmp_path / "2023/shop/t.csv", records), name="a")
    other_records = {name: (seed + 100, label, caption) for name, (seed, label, caption) in records.items()}
    table = write_table(tmp_path / "2024/shop/t.csv", other_records)
    bank = add_to_bank(bank, data=table)
    assert select_rows(bank, "SELECT count(*), count(DISTINCT key) FROM samples") == [(60, 60)]
    assert build(tmp_path, data=table).root != build(tmp_path, data=tmp_path / "2023/shop/t.csv").root
    with pytest.raises(UserError, match=r"--replace shop/t\.csv"):
        build(tmp_path, data=write_table(tmp_path / "else/t.csv", create_records(range(200, 230))), name="a")


def test_later_captions_supersede_earlier_but_unannotated_images_do_not(build, tmp_path):
    bank = build(tmp_path, data=write_table(tmp_path / "shop/t.csv", create_records(range(40))))
    holdout_seed = int(min(get_holdout_filenames(bank))[:4])
    records = create_records([7, 8, holdout_seed])
    corrections = {name: (seed, label, "corrected") for name, (seed, label, _) in records.items()}
    bank = add_to_bank(bank, data=write_table(tmp_path / "shop/few.csv", corrections))
    shutil.copytree(tmp_path / "shop", tmp_path / "bare", ignore=shutil.ignore_patterns("*.csv"))
    bank = add_to_bank(bank, data=tmp_path / "bare")
    for split, expected in (("train", (38, 2)), ("holdout", (2, 1))):
        texts = bank.read_caption_texts(bank.read_metadata(bank.get_split_rows(split)).list_captions()[0])
        assert (len(texts), texts.count("corrected")) == expected
    assert bank.revision.splits == {"train": 38, "holdout": 2}


def test_evaluation_set_is_updated_only_from_its_own_path(build, tmp_path):
    records = create_records(range(100, 110))
    evals = {"test": write_table(tmp_path / "b/t.csv", records)}
    bank = build(tmp_path, data=write_table(tmp_path / "a/t.csv", create_records(range(30))), evals=evals)
    write_table(tmp_path / "b/t.csv", records | {"0100.bmp": (100, "ant", "photo 100")})
    bank = add_to_bank(bank, evals=evals)
    assert bank.read_split_classes("test").labels.tolist() == [2, 1] * 4 + [2, 0]
    with pytest.raises(UserError, match="other images"):
        add_to_bank(bank, evals={"test": write_table(tmp_path / "c/t.csv", create_records(range(200, 210)))})


def test_add_rejects_revision_with_empty_training_split(bank_copy, scenes, contents):
    expected_files = contents(bank_copy)
    with pytest.raises(UserError, match="no training images"):
        add_to_bank(bank_copy, evals={"same": scenes / "train.csv"})
    assert contents(bank_copy) == expected_files


def test_reverted_bank_trains_and_reuses_features(bank_copy, bank, train, tmp_path, teacher_inputs):
    table = write_table(tmp_path / "more/t.csv", create_records(range(30)))
    extended = add_to_bank(bank_copy, data=table, views=3)
    reverted = loopclip.revert_bank(bank=bank_copy)
    assert (reverted.revision_number, reverted.revision.views, reverted.sources) == (3, 2, bank.sources)
    assert np.array_equal(select_training_rows(reverted, "true"), bank.get_split_rows("train"))
    assert train(bank=bank_copy, steps=1).scores
    for revision in (None, 0, 10**30):
        with pytest.raises(UserError, match=r"nothing to undo|Give 1 to 3"):
            loopclip.revert_bank(revision, bank=bank_copy)
    teacher_inputs.update(images=0)
    extended_again = add_to_bank(reverted, data=table, views=3)
    assert (teacher_inputs["images"], extended_again.revision.splits) == (0, extended.revision.splits)
    actual_views = select_rows(extended_again, "FROM views ORDER BY ALL")
    assert actual_views == select_rows(loopclip.revert_bank(2, bank=bank_copy), "FROM views ORDER BY ALL")
    assert loopclip.verify_bank(bank=bank_copy) == []


def test_revert_restores_exclusions_and_can_be_repaired(build, contents, tmp_path):
    evals = {"test": write_table(tmp_path / "b/t.csv", create_records(range(5)))}
    initial = build(tmp_path, data=write_table(tmp_path / "a/t.csv", create_records(range(30))), evals=evals)
    expected_rows = select_rows(initial, "FROM excluded")
    assert expected_rows
    add_to_bank(initial, evals={"more": write_table(tmp_path / "c/t.csv", create_records(range(5, 10)))})
    reverted = loopclip.revert_bank(bank=initial)
    assert select_rows(reverted, "FROM excluded") == expected_rows
    assert np.array_equal(reverted.get_split_rows("train"), initial.get_split_rows("train"))
    expected_files = contents(reverted.root)
    for revision_number in (1, 3):
        (reverted.root / f"excluded/revision-{revision_number}.parquet").unlink()
    assert contents(add_to_bank(reverted).root) == expected_files


def test_consensus_accepts_bank_with_retired_rows(build, tmp_path):
    initial = build(tmp_path, data=write_table(tmp_path / "t.csv", create_records(range(40))), name="a")
    updated = add_to_bank(initial, data=write_table(tmp_path / "t.csv", create_records(range(5, 50))))
    consensus = loopclip.consensus_bank([updated, build(tmp_path, data=tmp_path / "t.csv", name="b")], home=tmp_path)
    rows = consensus.get_split_rows("train")
    assert np.array_equal(rows, updated.get_split_rows("train"))
    assert np.abs(consensus.read_features("consensus", rows) - updated.read_features("pooled", rows)).max() < 0.01


def test_update_by_two_jobs_matches_single_job(build, contents, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "SMALL_PART_SIZE", 16)
    initial = build(tmp_path, data=write_table(tmp_path / "t.csv", create_records(range(0, 48, 2))))
    copy_directory = shutil.copytree(initial.root, tmp_path / "copy")
    table = write_table(tmp_path / "t.csv", create_records(range(40)))
    assert add_to_bank(copy_directory, data=table, job="1/2") is None
    assert add_to_bank(copy_directory, data=table, job="0/2") is not None
    assert contents(copy_directory) == contents(add_to_bank(initial, data=table).root)


@pytest.fixture(scope="module")
def extracted_format_1_workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_1")
    prefixes = tuple(f"workspace/{name}" for name in ("banks/plain", "plain", "scenes", "prompts.txt"))
    with tarfile.open(Path(__file__).parents[1] / "released/workspace.tar.xz") as archive:
        archive.extractall(directory, [member for member in archive if member.name.startswith(prefixes)], filter="data")
    return directory / "workspace"


@pytest.fixture
def format_1_workspace(extracted_format_1_workspace, tmp_path):
    """A writable workspace with the bank `plain` of format 1, its teacher and its source."""
    return shutil.copytree(extracted_format_1_workspace, tmp_path / "workspace")


def repeat_format_1_build(workspace):
    return loopclip.build_bank(
        teacher=f"local-dir:{workspace / 'plain'}",
        data=workspace / "scenes",
        name="plain",
        options=loopclip.SourceOptions(prompts=workspace / "prompts.txt"),
        home=workspace,
        **DEVICE_OPTIONS,
    )


def test_unfinished_format_1_build_is_rejected_with_advice(format_1_workspace):
    manifest_path = format_1_workspace / "banks/plain/manifest.json"
    manifest = json.loads(manifest_path.read_text()) | {"revisions": []}
    del manifest["crc32"]
    crc = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    manifest_path.write_text(json.dumps(manifest | {"crc32": crc}))
    with pytest.raises(UserError, match="loopclip remove plain"):
        repeat_format_1_build(format_1_workspace)
    loopclip.remove("plain", home=format_1_workspace)
    assert repeat_format_1_build(format_1_workspace).revision.format_version == 3


@pytest.mark.parametrize("deleted_pattern", [None, "*/part-000-*/view1_pooled/c*"])
def test_repeated_build_keeps_format_1_bank(format_1_workspace, teacher_inputs, deleted_pattern):
    initial = Bank(format_1_workspace / "banks/plain")
    assert (initial.manifest.format_version, loopclip.verify_bank(bank=initial)) == (1, [])
    if deleted_pattern:
        next(initial.root.glob(deleted_pattern)).unlink()
    bank = repeat_format_1_build(format_1_workspace)
    assert (bank.revision_number, bank.content_hash) == (initial.revision_number, initial.content_hash)
    assert loopclip.verify_bank(bank=bank) == []
    assert teacher_inputs == {"images": 120 if deleted_pattern else 0, "texts": []}
    assert all(entry.later_fingerprint for entry in bank.sources)


@pytest.mark.parametrize("deleted_pattern", ["*/part-000-*/pixels/c*", "samples/*", "excluded/revision-2*"])
def test_repair_rejects_format_1_samples_and_splits(format_1_workspace, contents, deleted_pattern):
    bank_directory = format_1_workspace / "banks/plain"
    next(bank_directory.glob(deleted_pattern)).unlink()
    expected_files = contents(bank_directory)
    with pytest.raises(UserError, match=r"has format 1.*Restore the bank from a copy"):
        repeat_format_1_build(format_1_workspace)
    assert contents(bank_directory) == expected_files


def test_format_1_bank_hashes_large_jpeg_at_full_size(format_1_workspace):
    initial = Bank(format_1_workspace / "banks/plain")
    path = format_1_workspace / "new/large.jpg"
    path.parent.mkdir()
    encoded_image = initial.read_encoded_images(initial.get_split_rows("train")[:1])[0]
    initial.decode_image(encoded_image).resize((1100, 1100)).save(path)
    bank = add_to_bank(initial, evals={"new": path.parent})
    assert bank.read_content_hashes(bank.get_split_rows("new")).tolist() == [compute_content_hash(Image.open(path))]


def test_new_revision_of_format_1_bank_excludes_near_duplicates(format_1_workspace, contents):
    initial = Bank(format_1_workspace / "banks/plain")
    initial_rows = initial.get_split_rows("train")
    copied_rows = initial_rows[:3]
    images = list(map(initial.decode_image, initial.read_encoded_images(copied_rows)))
    eval_directory = format_1_workspace / "new"
    eval_directory.mkdir()
    for row, image in zip(copied_rows, images, strict=True):
        image.resize((64, 64)).save(eval_directory / f"{row}.jpg", quality=80)
    expected_hashes = load_perceptual_hashes(initial, copied_rows)
    bank = add_to_bank(initial, evals={"new": eval_directory})
    assert set(initial_rows) - set(bank.get_split_rows("train")) == set(copied_rows)
    assert np.array_equal(bank.read_perceptual_hashes(copied_rows), expected_hashes)
    assert np.array_equal(expected_hashes[0], compute_perceptual_hash(images[0]))
    assert Bank(bank.root, initial.revision_number).content_hash == initial.content_hash

    expected_files = contents(bank.root)
    next(bank.root.glob("*/part-000-*/signature/c*")).unlink()
    add_to_bank(bank, evals={"new": eval_directory})
    assert contents(bank.root) == expected_files
    assert np.array_equal(loopclip.revert_bank(bank=bank.root).get_split_rows("train"), initial_rows)
