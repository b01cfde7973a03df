"""Parity of published weights with their library. These download models, so they run only with `-m published`."""

from pathlib import Path

import huggingface_hub
import numpy as np
import open_clip
import pytest
from PIL import Image

from loopclip.bank.teachers.encoder import TeacherEncoder
from loopclip.bank.teachers.loading import load_teacher
from loopclip.bank.transforms import resize_and_center_crop
from loopclip.distill.demo import draw_scenes
from loopclip.runtime.device import create_device_context
from tests.bank import reference_models

pytestmark = pytest.mark.published

TEXTS = ["A photo of a DOG.", "two people walk past a red brick church, in the rain!"]
REPOSITORY_BY_TEACHER = {
    "siglip": "timm/ViT-B-16-SigLIP",
    "laion2b": "laion/CLIP-ViT-B-16-laion2B-s34B-b88K",
    "openai": "timm/vit_base_patch16_clip_224.openai",
    "ViT-B-16-SigLIP2/webli": "timm/ViT-B-16-SigLIP2",
    "hf:google/siglip-base-patch16-224": "google/siglip-base-patch16-224",
    "hf:google/siglip2-base-patch16-224": "google/siglip2-base-patch16-224",
    "hf:google/vit-base-patch16-224": "google/vit-base-patch16-224",
    "hf:facebook/dinov2-small": "facebook/dinov2-small",
    "timm:vit_small_patch14_reg4_dinov2.lvd142m": "timm/vit_small_patch14_reg4_dinov2.lvd142m",
}


def compute_reference_outputs(name, images):
    library, _, model = name.partition(":")
    if library == "hf":
        return reference_models.run_transformers(model, images, TEXTS)
    if library == "timm":
        return reference_models.run_timm(model, images)
    if name == "laion2b":
        return reference_models.run_open_clip("ViT-B-16", images, TEXTS, "laion2b_s34b_b88k")
    if name == "openai":
        return reference_models.run_open_clip("ViT-B-16-quickgelu", images, TEXTS, "openai")
    directory = Path(huggingface_hub.hf_hub_download(REPOSITORY_BY_TEACHER[name], "tokenizer.json")).parent
    tokenizer = open_clip.tokenizer.HFTokenizer(directory, context_length=64, clean="canonicalize")
    return reference_models.run_open_clip(
        REPOSITORY_BY_TEACHER[name].removeprefix("timm/"), images, TEXTS, "webli", tokenizer
    )


def compute_encoder_outputs(name, images):
    teacher = load_teacher(name)
    info = teacher.build_info(name, None)
    encoder = TeacherEncoder(teacher, info, create_device_context("cpu", "fp32"), range(info.depth))
    assert encoder.vision and bool(encoder.text) == info.has_text
    pooled, layers = encoder.encode_images(
        np.stack([resize_and_center_crop(image, info.preprocess) for image in images]), None
    )
    return info, pooled, layers[:, :, 0], encoder.encode_texts(TEXTS) if info.has_text else None


@pytest.mark.parametrize("name", REPOSITORY_BY_TEACHER)
def test_encoder_matches_library_on_published_weights(name):
    images = [draw_scenes(1, "published")[0].image.resize((640, 320), Image.Resampling.BICUBIC)]
    info, pooled, layers, texts = compute_encoder_outputs(name, images)
    expected = compute_reference_outputs(name, images)
    assert reference_models.compute_min_cosine(pooled, expected.images) > 0.999
    assert (
        reference_models.compute_min_cosine(
            layers, reference_models.stack_first_tokens(expected.layers, info.patches_per_side**2)
        )
        > 0.999
    )
    if info.has_text:
        assert reference_models.compute_min_cosine(texts, expected.texts) > 0.9999
        np.testing.assert_allclose(
            reference_models.compute_logits(info, expected.images, texts), expected.logits, atol=0.02
        )
