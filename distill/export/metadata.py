"""loopclip.json, the metadata that describes an export."""

import json
from operator import not_
from pathlib import Path
from typing import Literal

from pydantic import Field

from loopclip.distill.config.run_config import migrate_run_config
from loopclip.distill.student import StudentConfig
from loopclip.runtime.config import FrozenConfig
from loopclip.runtime.errors import UserError

METADATA_FILENAME = "loopclip.json"
FORMAT_VERSION = 3

ExportFormat = Literal["safetensors", "open_clip", "transformers", "onnx", "hub_onnx", "immich"]
TowerName = Literal["vision", "text"]
ExportPrecision = Literal["fp32", "fp16", "int8"]

ONNX_FORMATS = ("onnx", "hub_onnx", "immich")
# By precision: the dtype in transformers.js, and the suffix of the files that it loads for it.
HUB_DTYPES = {"fp32": ("fp32", ""), "fp16": ("fp16", "_fp16"), "int8": ("q8", "_quantized")}


class ExportMetadata(FrozenConfig):
    format_version: int = FORMAT_VERSION
    format: ExportFormat
    run: str
    text_run: str | None = Field(default=None, exclude_if=not_)  # the run of the text tower, if it is not `run`
    identity: str  # the content hash of the run or adaptation, or of both runs
    teacher_sha256: str | None = None  # of the teacher's weights; formats 1 and 2 lack it
    towers: tuple[TowerName, ...]
    precision: ExportPrecision = "fp32"
    logit_scale: float | None = None  # the multiplier, not its logarithm; format 1 lacks it
    logit_bias: float | None = None
    template: str | None = None  # the prompt template that the model was adapted with
    shape: StudentConfig

    def get_graph_path(self, tower: TowerName) -> str:
        """Return the path of the ONNX graph of `tower`, relative to the export's directory."""
        if self.format == "hub_onnx":
            _, suffix = HUB_DTYPES[self.precision]
            return f"onnx/{tower}_model{suffix}.onnx"
        if self.format == "immich":
            return "visual/model.onnx" if tower == "vision" else "textual/model.onnx"
        return f"{tower}.onnx"

    @classmethod
    def read(cls, export_directory: Path) -> "ExportMetadata":
        """Read the metadata in `export_directory`, migrating that of format 1."""
        path = export_directory / METADATA_FILENAME
        try:
            fields = json.loads(path.read_bytes())
            format_version = fields["format_version"]
            if format_version > FORMAT_VERSION:
                raise UserError(
                    f"{export_directory} was exported by a newer loopclip (format {format_version}). Upgrade this one."
                )
            if format_version == 1:
                has_text = fields["format"] == "open_clip" or (export_directory / "tokenizer").is_dir()
                fields["towers"] = ["vision", "text"] if has_text else ["vision"]
                fields["shape"] = migrate_run_config(fields | {"settings": {}})["shape"]
            return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is corrupt. Export the run again.") from error


class UnsupportedExportError(UserError):
    """The requested format cannot represent the student's architecture."""

    def __init__(self, metadata: ExportMetadata, cause: str) -> None:
        super().__init__(
            f"--format {metadata.format} cannot express {metadata.run}: {cause}. Use --format safetensors or onnx."
        )
