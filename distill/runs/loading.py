"""Loading a model by name or path: a run, an adaptation or a teacher."""

import dataclasses
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from loopclip.bank.images import to_upright_rgb
from loopclip.bank.store.reader import Bank, open_bank
from loopclip.bank.teachers.base import Teacher
from loopclip.bank.teachers.loading import (
    TEACHER_DIRECTORY,
    get_local_directory,
    get_teacher_info,
    get_teacher_name,
    is_teacher_name,
    load_bank_teacher,
    load_stored_teacher,
    load_teacher,
)
from loopclip.bank.transforms import preprocess_crops, resize_and_center_crop
from loopclip.distill.losses.terms import get_loss_terms
from loopclip.distill.runs.aligned_student import load_aligned_student, load_student_tokenizer
from loopclip.distill.runs.checkpoint import load_tensors
from loopclip.distill.runs.layout import ADAPTER_FILENAME, BANK_TEACHER_SPEC, read_tensor_metadata
from loopclip.distill.runs.saved_run import SavedRun
from loopclip.distill.student import FrozenTextTower, Student, StudentConfig
from loopclip.evals.adapt.lora import get_adapted_names, merge_adapters
from loopclip.evals.contamination import THUMBNAIL_FINGERPRINT_DTYPE, TrainingImageIndex
from loopclip.evals.embedder import Embedder
from loopclip.models.config import PreprocessConfig, TeacherInfo
from loopclip.models.towers import TextTower
from loopclip.runtime.device import DeviceContext, create_device_context
from loopclip.runtime.errors import UserError
from loopclip.runtime.read_locks import hold_read_lock
from loopclip.runtime.seeding import hash_json
from loopclip.runtime.workspace import PathLike, Workspace


@dataclass
class LoadedModel:
    name: str
    spec: str  # the argument with which `load_model` loads it again
    content_hash: str  # changes with the weights
    embedder: Embedder
    teacher: TeacherInfo
    config: StudentConfig | None  # None for a teacher that was not converted to our towers
    run: SavedRun | None = None
    bank_opener: Callable[[], Bank] | None = None
    adaptation_directories: tuple[Path, ...] = ()
    adaptation_images: TrainingImageIndex = dataclasses.field(default_factory=TrainingImageIndex)
    template: str | None = None  # the prompt template that it was adapted with
    format_1_hash: str | None = None  # the `base_identity` in adaptations of format 1, which ignores the weights

    def get_training_images(self) -> TrainingImageIndex:
        """Return the images that the model trained or was adapted on, which evaluation must exclude."""
        if self.run is None:
            return self.adaptation_images
        return self.adaptation_images + self.run.provenance.load_training_images()

    def try_open_bank(self) -> Bank | None:
        """Open the model's bank. Return None if it is unavailable: a finished run does not need it."""
        try:
            return self.bank_opener() if self.bank_opener else None
        except UserError:
            return None

    def get_teacher_directory(self) -> Path:
        """Return the directory with the config, tokenizer and weights of a student's teacher."""
        assert self.run is not None
        return self.run.get_teacher_root() / TEACHER_DIRECTORY

    def get_source_names(self) -> list[str]:
        """Return the names of the data sources that a student and its ancestors trained on."""
        assert self.run is not None
        return list(self.run.provenance.record.sources)

    def require_text_tower(self) -> "LoadedModel":
        """Return this model, or raise `UserError` if it has no text tower."""
        if self.embedder.tokenizer is None:
            raise UserError(f"{self.name} has no text tower, because {self.teacher.name} has none.")
        return self


def load_student(
    run: PathLike,
    *,
    bank: PathLike | None = None,
    device: str = "cpu",
    precision: str = "fp32",
    home: PathLike | None = None,
) -> tuple[Any, Callable[[Image.Image], Tensor], Any]:
    """Load `run`, a run or an adaptation, as open_clip's (model, transform, tokenizer), in the teacher's space."""
    embedder = load_model(run, create_device_context(device, precision), bank, home).embedder
    return embedder.model, partial(_preprocess_image, embedder.preprocess), embedder.tokenizer


def _preprocess_image(preprocess: PreprocessConfig, image: Image.Image) -> Tensor:
    crop = torch.tensor(resize_and_center_crop(to_upright_rgb(image), preprocess))
    return preprocess_crops(crop[None], None, preprocess)[0]


def load_model(
    spec: PathLike,
    device_context: DeviceContext,
    bank: PathLike | None,
    home: PathLike | None,
    adapted_weight_names: Collection[str] = (),
    *,
    hash_teacher: bool = True,
    load_frozen_text: bool = True,
) -> LoadedModel:
    """Load the model that `spec` names: an adaptation, the teacher of `bank`, a named teacher or a run.

    `adapted_weight_names` are the weights that adapters are about to change. Two options skip the slowest steps:
    without `hash_teacher` a named teacher has an empty `content_hash`, and without `load_frozen_text` a run
    that trained no text tower gets none.
    """
    adaptation_directory = find_adaptation(spec, home)
    if adaptation_directory:
        model, _, metadata = load_adaptation(adaptation_directory, device_context, bank, adapted_weight_names)
        if metadata["task"] == "ground":
            raise UserError(f"{adaptation_directory.name} finds boxes. Use it with `loopclip adapt locate`.")
        return dataclasses.replace(model, spec=_get_model_spec(adaptation_directory, home))
    if spec == BANK_TEACHER_SPEC:
        teacher_bank = open_bank(bank, home)
        teacher = load_bank_teacher(teacher_bank)
        teacher_info = get_teacher_info(teacher_bank)
        model = _wrap_teacher(BANK_TEACHER_SPEC, teacher, teacher_info, device_context, adapted_weight_names)
        return dataclasses.replace(model, bank_opener=lambda: teacher_bank)
    if isinstance(spec, str) and is_teacher_name(spec) and not (Workspace(home).runs_directory / spec).is_dir():
        return _load_named_teacher(spec, device_context, adapted_weight_names, hash_teacher)
    run = SavedRun.find(spec, bank, home)
    model = _load_run(run, device_context, adapted_weight_names, load_frozen_text)
    return dataclasses.replace(model, spec=_get_model_spec(run.run_directory, home))


def find_adaptation(spec: PathLike, home: PathLike | None) -> Path | None:
    """Return the directory of the finished adaptation `spec`, a name in the workspace `home` or a path, if any."""
    for directory in (Workspace(home).runs_directory / spec, Path(spec)):
        if (directory / ADAPTER_FILENAME).exists():
            return directory
    return None


def load_adaptation(
    adaptation_directory: Path,
    device_context: DeviceContext,
    bank: PathLike | None,
    adapted_weight_names: Collection[str] = (),
) -> tuple[LoadedModel, dict[str, Tensor], dict[str, Any]]:
    """Return the base model with the adapters merged in, and the tensors and metadata in `adaptation_directory`."""
    directory = adaptation_directory.resolve()
    tensors, metadata = load_tensors(directory / ADAPTER_FILENAME)
    base_spec = metadata["base"]
    if base_spec == directory.name:
        raise UserError(f"{directory} has the name of the model that it adapts. Rename it.")
    weight_names = [*adapted_weight_names, *get_adapted_names(tensors)]
    base = load_model(base_spec, device_context, bank or metadata["bank"], directory.parent.parent, weight_names)
    is_format_1 = metadata["format_version"] == 1
    if metadata["base_identity"] not in (base.content_hash, base.format_1_hash if is_format_1 else None):
        raise UserError(
            f"{directory.name} adapts other weights than {base_spec} has now. Restore that model, or adapt it again."
        )
    hold_read_lock(directory, owner=base.embedder)
    merge_adapters(base.embedder.model, tensors)
    model = dataclasses.replace(
        base,
        name=directory.name,
        spec=directory.name,
        content_hash=hash_json(read_tensor_metadata(directory / ADAPTER_FILENAME)),
        format_1_hash=hash_json(metadata),
        adaptation_directories=(*base.adaptation_directories, directory),
        adaptation_images=base.adaptation_images + _read_adaptation_images(tensors, metadata["format_version"]),
        template=metadata["template"],
    )
    return model, tensors, metadata


def _read_adaptation_images(tensors: dict[str, Tensor], format_version: int) -> TrainingImageIndex:
    """Index the images that an adaptation trained on. Format 2 added perceptual hashes, and format 3 thumbnails."""
    perceptual_hashes = (tensors["signatures"].numpy(),) if format_version >= 2 else ()
    thumbnails = (tensors["thumbnail_marks"].numpy().view(THUMBNAIL_FINGERPRINT_DTYPE),) if format_version >= 3 else ()
    return TrainingImageIndex((tensors["contents"].numpy(),), perceptual_hashes, thumbnails)


def _get_model_spec(directory: Path, home: PathLike | None) -> str:
    """Return the name of `directory` inside the workspace, so that the workspace can move, and else its full path."""
    is_in_workspace = directory.resolve().parent == Workspace(home).runs_directory.resolve()
    return directory.name if is_in_workspace else str(directory.resolve())


def _load_run(
    run: SavedRun, device_context: DeviceContext, adapted_weight_names: Collection[str], load_frozen_text: bool
) -> LoadedModel:
    student = load_aligned_student(run, device_context)
    config = run.run_config.shape
    tokenizer = load_student_tokenizer(run)
    teacher_info = run.provenance.record.teacher
    if not any(term.trains_logit_scale for term in get_loss_terms(run.run_config.loss)):
        student.copy_logit_scale_and_bias(teacher_info)
    if load_frozen_text and teacher_info.has_text and not config.text:
        teacher = load_stored_teacher(run.get_teacher_root(), teacher_info)
        tokenizer = teacher.tokenizer
        config = _attach_teacher_text(student, config, teacher, teacher.convert_tower("text"), adapted_weight_names)
    student.set_device_and_dtype(device_context.device, device_context.dtype)
    return LoadedModel(
        name=run.run_directory.name,
        spec=run.run_directory.name,
        content_hash=run.content_hash,
        format_1_hash=run.run_config_hash,
        embedder=Embedder(student, config.vision.preprocess, device_context, tokenizer),
        teacher=teacher_info,
        config=config,
        run=run,
        bank_opener=run.open_bank,
    )


def _load_named_teacher(
    spec: str, device_context: DeviceContext, adapted_weight_names: Collection[str], hash_teacher: bool
) -> LoadedModel:
    name = get_teacher_name(spec)
    if not hash_teacher:
        teacher = load_teacher(spec)
        return _wrap_teacher(spec, teacher, teacher.build_info(name, None), device_context, adapted_weight_names)
    # The hash is of the weights file as a bank stores it, so the teacher is saved and loaded again.
    with tempfile.TemporaryDirectory() as temporary_directory:
        teacher_info = load_teacher(spec).save(Path(temporary_directory) / TEACHER_DIRECTORY, name)
        teacher = load_stored_teacher(Path(temporary_directory), teacher_info)
        local_directory = get_local_directory(spec)
        absolute_spec = spec if local_directory is None else f"local-dir:{local_directory}"
        return _wrap_teacher(absolute_spec, teacher, teacher_info, device_context, adapted_weight_names)


def _wrap_teacher(
    spec: str,
    teacher: Teacher,
    teacher_info: TeacherInfo,
    device_context: DeviceContext,
    adapted_weight_names: Collection[str],
) -> LoadedModel:
    """Wrap `teacher`. One that has a converter becomes a `Student`, which is faster and accepts HiVG's layer hooks."""
    vision_tower, text_tower = teacher.convert_towers()
    config = None
    model: Any = teacher
    # Adapters that were trained on a library's own modules have that library's parameter names.
    has_library_names = any(
        ".stack." not in name and not name.startswith("frozen_text.") for name in adapted_weight_names
    )
    if vision_tower is None or has_library_names:
        teacher.model.to(device_context.device)
        if teacher_info.library == "open_clip":
            model = teacher.model
    else:
        config = StudentConfig(embed_dim=teacher_info.embed_dim, vision=vision_tower.config, text=None)
        model = Student(config, None)
        model.visual = vision_tower
        model.copy_logit_scale_and_bias(teacher_info)
        if teacher_info.has_text:
            config = _attach_teacher_text(model, config, teacher, text_tower, adapted_weight_names)
        model.set_device_and_dtype(device_context.device, device_context.dtype).eval()
    return LoadedModel(
        name=teacher_info.name,
        spec=spec,
        content_hash=teacher_info.weights_sha256 or "",
        embedder=Embedder(model, teacher_info.preprocess, device_context, teacher.tokenizer),
        teacher=teacher_info,
        config=config,
    )


def _attach_teacher_text(
    student: Student,
    config: StudentConfig,
    teacher: Teacher,
    converted_tower: TextTower | None,
    adapted_weight_names: Collection[str],
) -> StudentConfig:
    """Give `student` the text tower of `teacher`, as `converted_tower` if there is one, and return its new config."""
    if converted_tower is None or any(name.startswith("frozen_text.") for name in adapted_weight_names):
        student.frozen_text = FrozenTextTower(teacher)
        return config
    student.text = converted_tower
    return config.model_copy(update={"text": converted_tower.config})
