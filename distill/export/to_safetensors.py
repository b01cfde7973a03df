"""--format safetensors: the towers as they were trained, with shared weights stored once, and load.py to run them."""

import shutil
from pathlib import Path

from loopclip.distill.export import standalone
from loopclip.distill.export.metadata import ExportMetadata
from loopclip.distill.export.state_dict import save_weights
from loopclip.distill.export.to_open_clip import write_tokenizer_directory
from loopclip.distill.runs.loading import LoadedModel


def write_safetensors(loaded: LoadedModel, metadata: ExportMetadata, directory: Path) -> None:
    """Write each of `metadata.towers` of `loaded` into `directory`, with the tokenizer and load.py."""
    student = loaded.embedder.model
    if "vision" in metadata.towers:
        save_weights(student.visual.state_dict(), directory / "vision.safetensors", metadata.precision)
    if "text" in metadata.towers:
        text_tower = student.text or student.frozen_text.tower
        save_weights(text_tower.state_dict(), directory / "text.safetensors", metadata.precision)
        write_tokenizer_directory(loaded, metadata, directory / "tokenizer")
    shutil.copyfile(standalone.__file__, directory / "load.py")
