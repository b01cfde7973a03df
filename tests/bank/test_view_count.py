"""The default view count, and banks with many views. All images are synthetic."""

import sys

import numpy as np
import open_clip
import pytest
import torch
import zarr

import loopclip
from loopclip.bank import view_defaults
from loopclip.bank.store.crop_loader import load_crops
from loopclip.bank.teachers.encoder import TeacherEncoder
from loopclip.bank.teachers.loading import load_bank_teacher
from loopclip.bank.write import build as build_module
from loopclip.bank.write import tasks, workers
from loopclip.models.transformer import forward_block
from loopclip.runtime.device import DeviceContext
from tests.bank.synthetic_sources import add_to_bank, write_images


@pytest.fixture
def set_device_type(monkeypatch):
    """Makes builds choose their view count as on the given device type: 6 views for 20 images on CUDA."""
    monkeypatch.setattr(view_defaults, "TOTAL_VIEW_COUNT", 120)

    def set_device_type(device_type):
        def get_view_count(_, image_count):
            return view_defaults.get_default_view_count(device_type, image_count)

        monkeypatch.setattr(build_module, "get_default_view_count", get_view_count)

    return set_device_type


@pytest.mark.parametrize("name", [None, "named"])
@pytest.mark.parametrize(("first_device", "second_device", "expected"), [("cuda", "cpu", 6), ("cpu", "cuda", 1)])
def test_default_view_count_survives_device_change(
    build, tmp_path, set_device_type, name, first_device, second_device, expected
):
    options = {"data": write_images(tmp_path / "photos", range(20)), "name": name}
    options["evals"] = {"test": write_images(tmp_path / "test", range(20, 25))}
    set_device_type(first_device)
    assert build(tmp_path, **options, job="0/2") is None
    set_device_type(second_device)
    bank = build(tmp_path, **options)
    assert bank.revision.views == expected
    assert build(tmp_path, **options).content_hash == bank.content_hash
    assert [path.parent for path in tmp_path.glob("banks/*/manifest.json")] == [bank.root]


def test_explicit_view_count_is_not_the_default(build, tmp_path, set_device_type, scenes):
    set_device_type("cuda")
    directory = write_images(tmp_path / "photos", range(20))
    view_counts = [build(tmp_path, data=directory, views=views).revision.views for views in (1, None, 1)]
    assert view_counts == [1, 6, 1]
    previews = [loopclip.preview_bank(data=scenes, limit=20, device=device) for device in ("cpu", "cuda:0")]
    assert [preview["views"] for preview in previews] == [1, 6]
    layer_view_bytes = 12 * 768 * 2
    all_layers = loopclip.preview_bank(data=scenes, limit=20, device="cuda", layers="all")
    assert all_layers["disk_bytes"] - previews[1]["disk_bytes"] == 20 * 4 * layer_view_bytes


@pytest.mark.parametrize("views", [None, 6])
def test_add_logs_teacher_passes_of_default_view_count(build, tmp_path, set_device_type, capsys, views):
    set_device_type("cuda")
    bank = build(tmp_path, data=write_images(tmp_path / "photos", range(20)), views=views)
    capsys.readouterr()
    add_to_bank(bank, data=write_images(tmp_path / "more", range(20, 50)))
    log_before_extraction, separator, _ = capsys.readouterr().err.partition("This needs about")
    assert separator
    assert ("30 more images take 180 teacher passes" in log_before_extraction) == (views is None)


@pytest.mark.parametrize(("layers", "expected_count"), [(None, 2), ("all", 7)])
def test_layers_are_stored_for_the_first_views(build, teacher, contents, tmp_path, layers, expected_count):
    bank = build(tmp_path, limit=20, views=1, layers=layers)
    assert bank.layer_view_count == 1
    bank = loopclip.add_to_bank(bank=bank, views=7, batch_size=16, device="cpu", precision="fp32")
    assert bank.layer_view_count == expected_count
    group = zarr.open_group(bank.root / "features.zarr", mode="r")["part-000-000000"]
    assert [f"view{index}_layers" in group for index in range(7)] == [index < expected_count for index in range(7)]

    model = open_clip.create_model_from_pretrained(teacher)[0].eval().requires_grad_(False)
    for view_index in range(7):
        crops = load_crops(bank, np.arange(20), view_index, 32)
        pixels = crops.to_model_input(bank.teacher.preprocess, torch.device("cpu"))
        expected = model.forward_intermediates(pixels, image_output_fmt="NLC", image_output_extra_tokens=True)
        assert np.allclose(group[f"view{view_index}_pooled"][:], expected["image_features"], atol=2e-3)
        if view_index < expected_count:
            expected_layers = torch.stack(expected["image_intermediates_prefix"], 1)
            assert np.allclose(group[f"view{view_index}_layers"][:], expected_layers, atol=1e-2, rtol=1e-2)
    query = "SELECT embedding FROM image_embeddings JOIN samples USING (key) WHERE view = 5 ORDER BY row"
    assert np.array_equal([row["embedding"] for row in loopclip.bank_sql(query, bank=bank)], group["view5_pooled"][:])

    expected_files = contents(bank.root)
    next(bank.root.glob("*/*/view4_pooled/c*")).unlink()
    loopclip.add_to_bank(bank=bank, views=7, batch_size=16, device="cpu", precision="fp32")
    assert contents(bank.root) == expected_files


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux decodes in processes")
def test_processes_write_many_parts_as_threads_do(build, contents, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "SMALL_PART_SIZE", 5)
    photos = write_images(tmp_path / "photos", range(32))
    expected = build(tmp_path / "threads", data=photos, views=3, batch_size=2)
    monkeypatch.setattr(workers, "should_fork_workers", lambda _: True)
    monkeypatch.setattr(workers, "get_default_worker_count", lambda _: 3)
    actual = build(tmp_path / "processes", data=photos, views=3, batch_size=2)
    assert contents(actual.root) == contents(expected.root)


def test_compiled_tower_sees_one_shape_and_returns_eager_features(bank, monkeypatch):
    batch_sizes = set()

    def record_batch_size(x, *arguments):
        batch_sizes.add(len(x))
        return forward_block(x, *arguments)

    context = DeviceContext(torch.device("cpu"), "fp32")
    encoder = TeacherEncoder(load_bank_teacher(bank), bank.teacher, context, (1, 3), batch_size=10)
    crops = np.random.default_rng(0).integers(0, 256, (10, 32, 32, 3), np.uint8)
    expected = encoder.encode_images(crops, None)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: record_batch_size)
    encoder.compile_image_tower()
    for count in (10, 9, 3):
        for actual_rows, expected_rows in zip(encoder.encode_images(crops[:count], None), expected, strict=True):
            np.testing.assert_allclose(actual_rows, expected_rows[:count], atol=2e-3, rtol=2e-3)
    assert batch_sizes == {10}
