"""Packing images for a device and rendering their views there, against Pillow."""

import numpy as np
import pytest
import torch
from PIL import Image

from loopclip.bank import packed_images
from loopclip.bank.packed_images import ImagePacker, ViewRenderer
from loopclip.bank.store.manifest import AugmentationConfig
from loopclip.bank.transforms import AugmentationParams, crop_and_resize, sample_augmentation
from loopclip.models.config import CLIP_PREPROCESS
from loopclip.runtime.device import DeviceContext

PREPROCESS = CLIP_PREPROCESS.with_size(16)
CPU = DeviceContext(torch.device("cpu"), "fp32")
VIEW_COUNT = 4


@pytest.mark.parametrize("seed", range(4))
def test_rendered_views_match_pillow_across_chunks_and_buckets(monkeypatch, seed):
    monkeypatch.setattr(packed_images, "MIN_BUCKET_SIDE", 24)
    monkeypatch.setattr(packed_images, "MAX_PACKED_SIDE", 80)
    monkeypatch.setattr(packed_images, "MAX_PACKED_BYTES", 30_000)
    rng = np.random.default_rng(seed)
    samples = []
    chunks = []
    for chunk_size in (9, 0, 12, 5):
        packer = ImagePacker(PREPROCESS, range(VIEW_COUNT), CPU)
        for _ in range(chunk_size):
            image = Image.fromarray(rng.integers(64, 192, (*rng.integers(1, 90, 2), 3), np.uint8))
            config = AugmentationConfig()
            params = [sample_augmentation(image, len(samples), view, PREPROCESS, config) for view in range(VIEW_COUNT)]
            first_view = int(rng.choice([0, 0, 0, 1, 3, VIEW_COUNT]))
            samples.append((image, np.array(params, np.float32), first_view))
            packer.add_image(*samples[-1])
        chunks.append(packer.pack_images().copy_for_upload(CPU))
        assert len(chunks[-1].pixels) <= 30_000
    assert {0, 1} == set(chunks[2].entries["is_cropped"])

    renderer = ViewRenderer(chunks, PREPROCESS, CPU)
    for view in range(VIEW_COUNT):
        image_indices = renderer.get_image_indices(view)
        assert sorted(image_indices) == [index for index, sample in enumerate(samples) if sample[2] <= view]
        crops, color_factors = renderer.render_view(view)
        assert (color_factors is None) == (view == 0)
        for row, (crop, image_index) in enumerate(zip(crops, image_indices, strict=True)):
            image, params, _ = samples[image_index]
            expected = crop_and_resize(image, AugmentationParams(*params[view]), 16, "bicubic")
            assert np.abs(crop.numpy().astype(int) - expected).max() <= 2
            assert view == 0 or color_factors[row].tolist() == params[view, 5:].tolist()
