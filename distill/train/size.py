"""A student's parameters, GMACs and latency beside its teacher's, and the `student_size` command."""

import time
from statistics import median

import torch

from loopclip.bank.store.reader import open_bank
from loopclip.bank.teachers.loading import get_teacher_info
from loopclip.distill.config.architecture import DFN2B, FROZEN, build_student_config
from loopclip.distill.student import StudentConfig, count_parameters
from loopclip.distill.train.request import ResolvedRequest, TrainOptions
from loopclip.models.config import TeacherInfo, TextConfig, TowerConfigs, VisionConfig
from loopclip.models.towers import TextTower, VisionTower
from loopclip.runtime.config import NameOrPath, expand_config_to_kwargs
from loopclip.runtime.device import DeviceContext, create_device_context
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import Workspace

WARMUP_CALL_COUNT = 1
TIMED_CALL_COUNT = 5
QUERY_TOKEN_COUNT = 16  # of the timed text. A causal tower skips the padding after it.
# A GPU runs one input of any tower in the time that its kernels take to launch, so it is timed on batches.
CUDA_BATCH_TOKEN_COUNT = 2**16
# A larger tower would take too much time or memory to measure.
MAX_TIMED_GMACS = 200
MAX_TIMED_PARAMS = 5e8


class SizeRequest(TrainOptions):
    """The keywords of `student_size`."""

    bank: NameOrPath | None = None


@expand_config_to_kwargs(SizeRequest)
def student_size(request: SizeRequest) -> list[Row]:
    """Return a row for each tower with a student's size and speed, without training it.

    The teacher is the one that `distill` would use, or dfn2b if there is no bank.
    """
    has_bank = request.bank is not None or any(Workspace(request.home).banks_directory.glob("*/manifest*.json"))
    bank = open_bank(request.bank, request.home) if has_bank else None
    teacher = get_teacher_info(bank) if bank else DFN2B
    resolved_request = ResolvedRequest.from_options(request)
    parent = resolved_request.parent
    config = parent.run_config.shape if parent else build_student_config(resolved_request.recipe, teacher, bank)
    vision_row, text_row = build_size_table(config, teacher)
    device_context = create_device_context(request.device)
    return [
        vision_row | measure_vision_latencies(config, teacher, device_context),
        text_row | measure_text_latencies(config, teacher, device_context),
    ]


def build_size_table(config: StudentConfig, teacher: TeacherInfo) -> list[Row]:
    """Return a row for each tower of `config`, beside `teacher`'s. A frozen tower counts, since inference needs it."""
    vision_row = _build_tower_row(config.vision, config.embed_dim) | {"image_size": config.vision.preprocess.size}
    if config.frozen_vision:
        vision_row["start"] = FROZEN
    text_row = dict.fromkeys(vision_row) | {
        "start": FROZEN if teacher.has_text else "none",
        "params": teacher.text_params,
        "mb": _to_megabytes(teacher.text_params),
        "gmacs": teacher.text_gmacs,
    }
    if config.text:
        text_row |= _build_tower_row(config.text, config.embed_dim)
    vision_row |= _build_teacher_columns(teacher.name, teacher.vision_params, teacher.vision_gmacs)
    text_row |= _build_teacher_columns(teacher.name, teacher.text_params, teacher.text_gmacs)
    return [{"tower": "vision", **vision_row}, {"tower": "text", **text_row}]


def _build_tower_row(config: VisionConfig | TextConfig, embed_dim: int) -> Row:
    parameter_count = count_parameters(config, embed_dim)
    return {
        "start": "inherited" if config.inherited else "random",
        "layout": str(config.layout),
        "width": config.width,
        "heads": config.heads,
        "neurons": config.mlp_width,
        "reuse": config.layout.reuse,
        "params": parameter_count,
        "mb": _to_megabytes(parameter_count),
        "gmacs": config.count_gmacs(embed_dim),
    }


def _build_teacher_columns(teacher_name: str, parameter_count: int | None, gmacs: float | None) -> Row:
    return {
        "teacher": teacher_name,
        "teacher_params": parameter_count,
        "teacher_mb": _to_megabytes(parameter_count),
        "teacher_gmacs": gmacs,
    }


def _to_megabytes(parameter_count: int | None) -> float | None:
    """Return the size of `parameter_count` values in fp32."""
    return parameter_count and 4 * parameter_count / 1e6


def measure_vision_latencies(
    config: StudentConfig, teacher: TeacherInfo, device_context: DeviceContext
) -> dict[str, float | None]:
    """Measure the image towers of `config` and of `teacher`, which comes from `get_teacher_info`."""
    teacher_config = (teacher.towers or TowerConfigs()).vision
    return {
        "ms": measure_latency_ms(config.vision, config.embed_dim, device_context),
        "teacher_ms": measure_latency_ms(teacher_config, teacher.embed_dim, device_context),
    }


def measure_text_latencies(
    config: StudentConfig, teacher: TeacherInfo, device_context: DeviceContext
) -> dict[str, float | None]:
    """Measure the text towers of `config` and of `teacher`. A frozen tower has the teacher's latency."""
    teacher_ms = measure_latency_ms((teacher.towers or TowerConfigs()).text, teacher.embed_dim, device_context)
    student_ms = measure_latency_ms(config.text, config.embed_dim, device_context) if config.text else teacher_ms
    return {"ms": student_ms, "teacher_ms": teacher_ms}


def create_query_tokens(config: TextConfig) -> torch.Tensor:
    """Return the padded tokens [1, T] of a text of `QUERY_TOKEN_COUNT` tokens, with which text towers are timed."""
    tokens = torch.full((1, config.tokens), config.pad_id)
    token_count = min(QUERY_TOKEN_COUNT, config.tokens) - config.pad_ends
    tokens[0, :token_count] = (config.pad_id + 1 + torch.arange(token_count)) % config.vocabulary
    return tokens


@torch.inference_mode()
def measure_latency_ms(
    config: VisionConfig | TextConfig | None, embed_dim: int, device_context: DeviceContext
) -> float | None:
    """Measure the median time of one image or query through `config` in PyTorch, unless it is None or too large.

    On CUDA, this is the time of a batch divided by its size.
    """
    if config is None:
        return None
    if config.count_gmacs(embed_dim) > MAX_TIMED_GMACS or count_parameters(config, embed_dim) > MAX_TIMED_PARAMS:
        return None
    # Inference merges deltas once, and then runs plain blocks.
    config = config.without_loops() if config.delta_rank else config
    tower: VisionTower | TextTower
    if isinstance(config, VisionConfig):
        tower = VisionTower(config, embed_dim, None)
        inputs = torch.zeros(1, 3, config.preprocess.size, config.preprocess.size)
        token_count = config.tokens
    else:
        tower = TextTower(config, embed_dim, None)
        inputs = tower.trim_tokens(create_query_tokens(config))
        token_count = inputs.shape[1]
    tower.to_empty(device=device_context.device)
    for weight in tower.parameters():
        weight.zero_()  # the time hardly depends on the values, and sampling random ones is slow
    tower.set_device_and_dtype(device_context.device, device_context.dtype).freeze_for_inference()
    batch_size = max(CUDA_BATCH_TOKEN_COUNT // token_count, 1) if device_context.is_cuda else 1
    inputs = inputs.to(device_context.device).expand(batch_size, *inputs.shape[1:]).contiguous()
    latencies_ms = []
    for _ in range(WARMUP_CALL_COUNT + TIMED_CALL_COUNT):
        start_time = time.perf_counter()
        tower(inputs)
        device_context.synchronize()
        latencies_ms.append(1000 * (time.perf_counter() - start_time) / batch_size)
    return float(f"{median(latencies_ms[WARMUP_CALL_COUNT:]):.4g}")
