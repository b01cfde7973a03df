"""Checking reduced-precision and stored features against the unmodified teacher in fp32."""

import numpy as np
import torch
import torch.nn.functional as F

from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.base import Teacher
from loopclip.bank.teachers.encoder import TeacherEncoder
from loopclip.models.config import TeacherInfo
from loopclip.runtime.device import DeviceContext
from loopclip.runtime.seeding import derive_seed, sample_rows

CHECK_SAMPLE_SIZE = 16
PROBE_IMAGE_COUNT = 4
PROBE_TEXTS = ("a dog", "Two people are riding their bicycles along a beach at sunset.")
MIN_PROBE_COSINE = 0.9995
MAX_ASPECT_RATIO = 32  # the teacher's own transform can exhaust memory by upscaling a narrower image


@torch.no_grad()
def is_precision_sufficient(teacher: Teacher, teacher_info: TeacherInfo, device_context: DeviceContext) -> bool:
    """Whether `teacher` reproduces its fp32 features of synthetic inputs in the precision of `device_context`.

    The native implementation keeps its residual stream in fp32, so there only fp16 can fail.
    """
    precision = device_context.precision
    has_native_tower = (teacher_info.towers or teacher.convert_towers().configs).vision
    if precision == "fp32" or (precision == "bf16" and has_native_tower):
        return True
    if any(isinstance(module, torch.nn.BatchNorm2d) for module in teacher.image_tower.modules()):
        return False  # batch norm subtracts large, close values, and the error shows only on some photographs
    encoder = TeacherEncoder(teacher, teacher_info, device_context)
    noise = torch.randn(PROBE_IMAGE_COUNT, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    images = F.interpolate(noise, teacher_info.preprocess.size, mode="bicubic").to(device_context.device)
    with device_context.autocast():
        features = encoder.vision(images)[0] if encoder.vision else teacher.encode_image(images)
    pairs = [(features, teacher.encode_image(images))]
    if teacher_info.has_text and precision == "fp16":
        tokens = teacher.tokenizer(list(PROBE_TEXTS)).to(device_context.device)
        with device_context.autocast():
            features = encoder.text(tokens)[0] if encoder.text else teacher.encode_text(tokens)
        pairs.append((features, teacher.encode_text(tokens)))
    return all(F.cosine_similarity(actual.float(), expected).min() >= MIN_PROBE_COSINE for actual, expected in pairs)


@torch.inference_mode()
def measure_min_cosine(bank: Bank, first_row: int, teacher: Teacher, device: torch.device) -> float | None:
    """Return the lowest cosine between stored features and those of `teacher` with its own transform.

    The sample has images of every split from `first_row` on, and their first captions.
    """
    rng = np.random.default_rng(derive_seed(0, "check"))
    new_rows_by_split = []
    for split_rows in map(bank.get_split_rows, bank.revision.splits):
        new_rows = split_rows[split_rows.searchsorted(first_row) :]
        if len(new_rows):
            new_rows_by_split.append(new_rows)
    if not new_rows_by_split:
        return None
    count_per_split = -(-CHECK_SAMPLE_SIZE // len(new_rows_by_split))
    sampled_rows = np.concatenate(
        [rng.choice(rows, min(count_per_split, len(rows)), replace=False) for rows in new_rows_by_split]
    )
    cosines = []
    for row in sampled_rows[:, None]:
        image = bank.decode_image(bank.read_encoded_images(row)[0])
        if max(image.size) <= MAX_ASPECT_RATIO * min(image.size):
            expected = teacher.encode_image(teacher.transform(image)[None].to(device))
            cosines.append(_compute_min_cosine(expected, bank.read_features("pooled", row)))
    metadata = bank.read_metadata(sampled_rows)
    caption_indices = metadata.first_caption[metadata.caption_count > 0]
    if len(caption_indices) and bank.teacher.has_text:
        expected = teacher.encode_reference_texts(bank.read_caption_texts(caption_indices), device)
        cosines.append(_compute_min_cosine(expected, bank.read_caption_features(caption_indices)))
    return round(min(cosines), 6) if cosines else None


@torch.inference_mode()
def measure_min_text_cosine(bank: Bank, teacher: Teacher, device: torch.device) -> float | None:
    """Return the lowest cosine with `teacher` in a sample of the texts that the revision `bank` appends."""
    if not bank.added_texts:
        return None
    text_count = sum(part.texts for part in bank.text_parts)
    added_indices = np.arange(text_count - bank.added_texts.count, text_count)
    text_indices = sample_rows(added_indices, CHECK_SAMPLE_SIZE, derive_seed(0, "check"))
    expected = teacher.encode_reference_texts(bank.read_texts(text_indices), device)
    return round(_compute_min_cosine(expected, bank.read_text_features(text_indices)), 6)


def _compute_min_cosine(expected: torch.Tensor, stored: np.ndarray) -> float:
    return F.cosine_similarity(expected.cpu(), torch.from_numpy(stored).float()).min().item()
