"""Loading the model that `embed`, `classify` and `bank search` apply: an export, a run, an adaptation or a teacher.

`runs.loading` is imported lazily. It imports open_clip, which takes seconds, and which most exports do not need.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from loopclip.distill.export.loading import load_export
from loopclip.distill.export.metadata import METADATA_FILENAME, ExportMetadata, TowerName
from loopclip.evals.embedder import Embedder
from loopclip.runtime.device import DeviceContext
from loopclip.runtime.errors import UserError
from loopclip.runtime.workspace import PathLike, Workspace


class InferenceModel(NamedTuple):
    name: str
    embedder: Embedder
    embed_dim: int
    template: str | None  # the prompt template that it was adapted with
    content_hash: str  # changes with the weights; a run and its fp32 exports share it
    teacher_sha256: str | None  # None for an export that does not record it


def find_export_directory(model: PathLike, home: PathLike | None) -> Path | None:
    """Return `model` as an export directory, if it is one. For a bare name, a run of that name takes precedence."""
    directory = Path(model).expanduser()
    is_run_name = model == directory.name and (Workspace(home).runs_directory / directory.name).is_dir()
    return directory.resolve() if (directory / METADATA_FILENAME).is_file() and not is_run_name else None


def load_inference_model(
    model: PathLike,
    towers: Sequence[TowerName],
    device_context: DeviceContext,
    bank: PathLike | None,
    home: PathLike | None,
    hash_teacher: bool = False,
) -> InferenceModel:
    """Load `model`, which is an export or anything that `load_model` takes, and check that it has `towers`.

    Without `hash_teacher`, a named teacher loads faster and has an empty `content_hash`.
    """
    export_directory = find_export_directory(model, home)
    if export_directory:
        metadata = ExportMetadata.read(export_directory)
        for tower in towers:
            if tower not in metadata.towers:
                raise UserError(f"The export {model} has no {tower} tower. Use one with both, or the run itself.")
        embedder = load_export(export_directory, metadata, device_context)
        content_hash = metadata.identity + ("" if metadata.precision == "fp32" else f"-{metadata.precision}")
        embed_dim = metadata.shape.embed_dim
        return InferenceModel(
            metadata.run, embedder, embed_dim, metadata.template, content_hash, metadata.teacher_sha256
        )
    from loopclip.distill.runs.loading import load_model

    loaded = load_model(model, device_context, bank, home, hash_teacher=hash_teacher, load_frozen_text="text" in towers)
    if "text" in towers:
        loaded.require_text_tower()
    embed_dim = (loaded.config or loaded.teacher).embed_dim
    teacher_sha256 = loaded.teacher.weights_sha256 or ""
    return InferenceModel(loaded.name, loaded.embedder, embed_dim, loaded.template, loaded.content_hash, teacher_sha256)
