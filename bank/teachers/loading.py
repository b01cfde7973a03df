"""Loading a teacher from the value of --teacher and --weights, or from the copy in a bank.

`spec` is the value of --teacher throughout. The model libraries are imported only when a teacher is loaded.
"""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loopclip.bank.store.manifest import compute_file_crc
from loopclip.bank.store.reader import Bank
from loopclip.bank.teachers.custom_weights import find_custom_weights
from loopclip.bank.teachers.hub import describe_download_failure
from loopclip.bank.teachers.library_logging import silence_model_libraries
from loopclip.bank.teachers.transformers_files import (
    ADAPTER_CONFIG,
    ENTRY_FILES,
    MODULE_LIST,
    PROCESSOR_FILES,
    ModelFiles,
    list_local_directories,
    locate_model_files,
)
from loopclip.models.config import TeacherInfo, TowerConfigs
from loopclip.runtime.errors import UserError
from loopclip.runtime.workspace import PathLike

if TYPE_CHECKING:
    from loopclip.bank.teachers.base import Teacher

TEACHER_DIRECTORY = "teacher"
TEACHER_ALIASES = {
    "siglip": "ViT-B-16-SigLIP/webli",
    "dfn2b": "ViT-B-16-quickgelu/dfn2b",
    "laion2b": "ViT-B-16/laion2b_s34b_b88k",
    "openai": "ViT-B-16-quickgelu/openai",
}
VIT_MINILM = "vit-minilm"
TEACHER_CHOICES = (
    f"{', '.join(TEACHER_ALIASES)}, {VIT_MINILM}, an open_clip ARCH/TAG, hf-hub:REPO, local-dir:FOLDER, "
    "timm:NAME or hf:NAME"
)


def get_local_directory(spec: str) -> Path | None:
    """Return the local directory that `spec` refers to, or None if it names a published model."""
    if spec in TEACHER_ALIASES or spec == VIT_MINILM:
        return None
    path = Path(spec.removeprefix("local-dir:").removeprefix("hf:")).expanduser()
    return path.resolve() if spec.startswith("local-dir:") or path.is_dir() else None


def is_teacher_name(spec: str) -> bool:
    """Return whether `spec` names a teacher, as opposed to a run."""
    if Path(spec).is_dir():
        # A run has a config.json too.
        filenames = ("open_clip_config.json", *PROCESSOR_FILES, ADAPTER_CONFIG, MODULE_LIST)
        return any((Path(spec) / filename).exists() for filename in filenames)
    return (
        spec in (*TEACHER_ALIASES, VIT_MINILM)
        or ":" in spec
        or (spec.count("/") == 1 and not spec.startswith((".", "runs")))
    )


def get_teacher_name(spec: str) -> str:
    """Return the name to record for `spec`. For a local directory it is the base name, so no path is stored."""
    directory = get_local_directory(spec)
    return directory.name if directory else spec


def identify_teacher(spec: str, weights: PathLike | None = None) -> tuple[str, list[int]]:
    """Return the teacher's name, and the CRCs of the local files of `spec` and `weights`."""
    local_directory = get_local_directory(spec)
    directories = [local_directory] if local_directory else []
    if local_directory and _detect_library(spec, local_directory) == "hf":
        with wrap_load_errors(spec):
            directories = list_local_directories(local_directory)
    files = [path for directory in directories for path in sorted(directory.glob("*")) if path.is_file()]
    name = get_teacher_name(spec)
    if weights is not None:
        # A trainer may keep adding checkpoints next to the selected one.
        files = [*(path for path in files if path.suffix == ".json"), _require_weights_file(weights)]
        name = f"{name}+{Path(weights).stem}"
    return name, [compute_file_crc(path) for path in files]


def load_teacher(spec: str, weights: PathLike | None = None) -> "Teacher":
    """Load the teacher `spec`, downloading it if necessary. `weights` is a checkpoint that replaces its weights."""
    from loopclip.bank.teachers.base import require_distinct_texts

    directory = get_local_directory(spec)
    weights_path = None if weights is None else _require_weights_file(weights)
    library = _detect_library(spec, directory)
    if weights_path and library != "open_clip":
        raise UserError(
            f"--weights takes open_clip's checkpoints. Save {spec} with your weights, and name that directory."
        )
    with wrap_load_errors(spec), silence_model_libraries():
        if spec == VIT_MINILM:
            from loopclip.bank.teachers.vit_minilm import get_vit_minilm_directory

            directory = get_vit_minilm_directory()
        if library == "hf":
            teacher = _load_transformers_teacher(spec, locate_model_files(directory or spec.partition(":")[2]))
        elif directory is not None:
            teacher = _load_from_directory(directory, library, weights_path or find_custom_weights(directory))
        elif library == "open_clip":
            teacher = _load_open_clip_teacher(spec, weights_path)
        else:
            teacher = _load_timm_teacher(spec.partition(":")[2])
        if teacher.tokenizer:
            require_distinct_texts(teacher.tokenizer, teacher.encode_text, spec)
    return teacher


def copy_teacher(spec: str, weights: PathLike | None, bank_directory: Path, name: str) -> tuple["Teacher", TeacherInfo]:
    """Save the teacher `spec` with `weights` in `bank_directory` under `name`, and return it with its TeacherInfo."""
    from loopclip.bank.teachers.plain_clip import read_plain_clip

    directory = get_local_directory(spec)
    plain_clip = None
    if weights is None and _detect_library(spec, directory) == "open_clip":
        if directory:
            reject_custom_code(directory)
        plain_clip = None if directory and find_custom_weights(directory) else read_plain_clip(spec, directory, name)
    if plain_clip:
        info = plain_clip.save(bank_directory / TEACHER_DIRECTORY)
        return load_stored_teacher(bank_directory, info), info
    teacher = load_teacher(spec, weights)
    return teacher, teacher.save(bank_directory / TEACHER_DIRECTORY, name)


def _require_weights_file(weights: PathLike) -> Path:
    path = Path(weights).expanduser()
    if not path.is_file():
        raise UserError(f"--weights {path} is not a file. Give one checkpoint, such as checkpoints/epoch_10.pt.")
    return path


def _detect_library(spec: str, directory: Path | None) -> str:
    if spec.startswith("timm:"):
        return "timm"
    if spec.startswith("hf:"):
        return "hf"
    if directory is None or (directory / "open_clip_config.json").exists():
        return "open_clip"
    return "hf" if any((directory / filename).exists() for filename in ENTRY_FILES) else "open_clip"


def _load_open_clip_teacher(spec: str, weights: Path | None) -> "Teacher":
    import open_clip

    from loopclip.bank.teachers.open_clip_teacher import OpenClipTeacher

    if spec.startswith("hf-hub:"):
        return OpenClipTeacher(spec, weights=weights)
    name = TEACHER_ALIASES.get(spec, spec)
    architecture, _, tag = name.rpartition("/")
    architecture = architecture.replace("/", "-")
    untagged_name = name.replace("/", "-")
    if open_clip.get_pretrained_cfg(architecture, tag):
        return OpenClipTeacher(architecture, tag, weights)
    if weights and untagged_name in open_clip.list_models():
        return OpenClipTeacher(untagged_name, weights=weights)
    for candidate in (architecture, untagged_name):
        if candidate in open_clip.list_models():
            tags = ", ".join(open_clip.list_pretrained_tags_by_model(candidate)) or "none is published"
            raise UserError(
                f"{spec!r} names no weights. Add --weights FILE, or use {candidate}/TAG with one of: {tags}."
            )
    raise UserError(f"Unknown teacher {spec!r}. Use {TEACHER_CHOICES}.")


def get_teacher_info(bank: Bank) -> TeacherInfo:
    """Return the TeacherInfo of `bank` with `towers` set.

    If the manifest does not record them, as in format 1, they are computed from the bank's copy of the teacher.
    """
    info = bank.teacher
    if info.towers is not None:
        return info
    if info.library == "none":
        return info.model_copy(update={"towers": TowerConfigs()})
    bank.require_valid_files(f"{TEACHER_DIRECTORY}/")
    return _inspect_stored_teacher(bank.root.resolve(), info)


@lru_cache
def _inspect_stored_teacher(bank_directory: Path, info: TeacherInfo) -> TeacherInfo:
    return load_stored_teacher(bank_directory, info).build_info(info.name, info.weights_sha256)


def load_bank_teacher(bank: Bank) -> "Teacher":
    """Verify the checksums of the teacher's files in `bank`, and load it."""
    bank.require_valid_files(f"{TEACHER_DIRECTORY}/")
    return load_stored_teacher(bank.root, bank.teacher)


def load_stored_teacher(bank_directory: Path, info: TeacherInfo) -> "Teacher":
    """Load the copy of the teacher `info` in `bank_directory`. It needs no network and no model cache.

    If `info` has its tower configs, the model library is imported only when its own model is first used.
    """
    from loopclip.bank.teachers.base import OPEN_CLIP_WEIGHTS_FILENAME, WEIGHTS_FILENAME
    from loopclip.bank.teachers.deferred import DeferredTeacher

    if info.library == "none":
        raise UserError("This bank was imported with no teacher. Import it again with --teacher.")
    directory = (bank_directory / TEACHER_DIRECTORY).resolve()
    if info.towers is None:
        return _load_library_teacher(directory, info)
    reject_custom_code(directory)
    return DeferredTeacher(
        info,
        directory / (OPEN_CLIP_WEIGHTS_FILENAME if info.library == "open_clip" else WEIGHTS_FILENAME),
        load_tokenizer=partial(load_teacher_tokenizer, directory.parent, info),
        load_library_teacher=partial(_load_library_teacher, directory, info),
    )


def load_teacher_tokenizer(bank_directory: Path, info: TeacherInfo) -> Any:
    """Load the tokenizer of the teacher `info` from its copy in `bank_directory`."""
    from loopclip.bank.teachers.tokenizer import load_directory_tokenizer

    reject_custom_code(bank_directory / TEACHER_DIRECTORY)
    with wrap_load_errors(info.name):
        return load_directory_tokenizer(bank_directory / TEACHER_DIRECTORY)


def _load_library_teacher(directory: Path, info: TeacherInfo) -> "Teacher":
    with wrap_load_errors(info.name), silence_model_libraries():
        if info.library == "hf":
            return _load_transformers_teacher(info.name, ModelFiles(directory), is_stored=True)
        return _load_from_directory(directory, info.library)


def reject_custom_code(directory: Path) -> None:
    """Raise UserError if a config in `directory` refers to custom Python code."""
    # transformers would offer to import the Python files that this key names.
    for config_path in directory.glob("*config.json"):
        try:
            normalized_json = json.dumps(json.loads(config_path.read_bytes()))
        except ValueError:
            continue  # transformers cannot parse it either
        except RecursionError:
            raise UserError(f"{config_path} is nested too deeply to be a model's config.") from None
        if '"auto_map"' in normalized_json:  # at any depth, and however the file escapes it
            raise UserError(f"{config_path} asks to run its own code, which loopclip never does. Choose another model.")


def _load_from_directory(directory: Path, library: str, weights: Path | None = None) -> "Teacher":
    from loopclip.bank.teachers.open_clip_teacher import OpenClipTeacher

    reject_custom_code(directory)
    if library == "timm":
        return _load_timm_teacher(directory)
    return OpenClipTeacher(f"local-dir:{directory}", weights=weights)


def _load_timm_teacher(source: str | Path) -> "Teacher":
    from loopclip.bank.teachers.timm_teacher import TimmTeacher

    return TimmTeacher(source)


def _load_transformers_teacher(name: str, files: ModelFiles, is_stored: bool = False) -> "Teacher":
    from loopclip.bank.teachers.transformers_teacher import TransformersTeacher

    for directory in files.directories:
        reject_custom_code(directory)
    if not is_stored:
        find_custom_weights(files.model_directory)  # rejects several checkpoints; transformers would pick one
    return TransformersTeacher(name, files, is_stored)


@contextmanager
def wrap_load_errors(spec: str) -> Iterator[None]:
    """Convert any exception that a model library raises while loading `spec` to a UserError."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise  # a full disk has its own message
        raise UserError(_format_load_error(spec, error)) from error


def _format_load_error(spec: str, error: BaseException) -> str:
    download_failure = describe_download_failure(error)
    reason = download_failure or " ".join(str(error).split())[:400]
    if get_local_directory(spec) is not None and download_failure is None:
        return f"The teacher {spec} did not load: {reason} The directory needs the model's config and its weights."
    other_teachers = ", ".join(name for name in (*TEACHER_ALIASES, VIT_MINILM) if name != spec)
    return (
        f"The teacher {spec} did not load: {reason} You can also try another teacher ({other_teachers}), "
        "or fetch the files elsewhere and pass --teacher local-dir:FOLDER."
    )
