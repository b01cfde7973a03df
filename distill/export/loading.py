"""Loading an export of any format with the libraries that its users have. No code in its directory is run."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from loopclip.bank.teachers.loading import load_teacher, reject_custom_code, wrap_load_errors
from loopclip.distill.export import standalone
from loopclip.distill.export.metadata import ONNX_FORMATS, ExportMetadata, TowerName
from loopclip.distill.export.tokenizer import TOKENIZER_FILENAME, tokenize_texts
from loopclip.evals.embedder import Embedder
from loopclip.runtime.device import DeviceContext, create_device_context
from loopclip.runtime.errors import UserError, import_extra

TOKENIZER_DIRECTORIES = {"hub_onnx": ".", "immich": "textual"}  # by format; the others have "tokenizer"


def load_export(export_directory: Path, metadata: ExportMetadata, device_context: DeviceContext) -> Embedder:
    """Load the export in `export_directory`. An ONNX export runs on the CPU, whatever `device_context` is."""
    preprocess = metadata.shape.vision.preprocess
    if metadata.format in ("open_clip", "transformers"):
        library_model = load_teacher(f"local-dir:{export_directory}")
        library_model.model.to(device_context.device)
        return Embedder(library_model, preprocess, device_context, library_model.tokenizer)
    is_onnx = metadata.format in ONNX_FORMATS
    for tower in metadata.towers:
        path = export_directory / (metadata.get_graph_path(tower) if is_onnx else f"{tower}.safetensors")
        if not path.is_file():
            raise UserError(f"{path} is missing. Copy the whole export, or export the run again.")
    tokenizer_directory = export_directory / TOKENIZER_DIRECTORIES.get(metadata.format, "tokenizer")
    tokenizer = _load_tokenizer(tokenizer_directory, metadata) if "text" in metadata.towers else None
    if is_onnx:
        cpu_context = create_device_context("cpu", "fp32")
        return Embedder(OnnxStudent(export_directory, metadata), preprocess, cpu_context, tokenizer)
    student = standalone.Student(export_directory, str(device_context.device), metadata.model_dump(mode="json"))
    return Embedder(student, preprocess, device_context, tokenizer)


def _load_tokenizer(directory: Path, metadata: ExportMetadata) -> Callable[[list[str]], Tensor]:
    reject_custom_code(directory)
    with wrap_load_errors(str(directory)):
        if metadata.format_version > 1:
            return partial(tokenize_texts, Tokenizer.from_file(str(directory / TOKENIZER_FILENAME)))
        import open_clip

        return open_clip.get_tokenizer(f"local-dir:{directory}")


def create_onnx_session(model: Path | bytes) -> Any:
    """Create an onnxruntime session for `model` on the CPU, with as many threads as torch has."""
    onnxruntime = import_extra("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # errors only
    # Idle threads would spin, and take the cores from whatever runs between two calls.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class OnnxStudent:
    """An ONNX export with open_clip's interface. Each tower's session is created on first use."""

    def __init__(self, export_directory: Path, metadata: ExportMetadata) -> None:
        preprocess = metadata.shape.vision.preprocess
        self.mean, self.std = torch.tensor([preprocess.mean, preprocess.std])[:, :, None, None]
        self.get_session = cache(lambda tower: create_onnx_session(export_directory / metadata.get_graph_path(tower)))
        self.format = metadata.format
        self.is_int8 = metadata.precision == "int8"

    def encode_image(self, images: Tensor) -> Tensor:
        """Embed normalized `images`. The onnx format's graph takes pixels in [0, 1], so the normalization is undone."""
        return self._run_tower("vision", images * self.std + self.mean if self.format == "onnx" else images)

    def encode_text(self, tokens: Tensor) -> Tensor:
        return self._run_tower("text", tokens.int() if self.format == "immich" else tokens)

    def _run_tower(self, tower: TowerName, inputs: Tensor) -> Tensor:
        session = self.get_session(tower)
        input_name = session.get_inputs()[0].name
        # int8 computes activation scales over a whole batch, and one embedding should not depend on the others.
        batches = inputs.split(1) if self.is_int8 else [inputs]
        outputs = [session.run(None, {input_name: batch.numpy()})[0] for batch in batches]
        return torch.from_numpy(np.concatenate(outputs))
