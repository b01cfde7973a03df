"""--format hub_onnx: the Hugging Face Hub's usual ONNX layout, which transformers.js and fastembed load."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from PIL import Image

from loopclip.distill.export.metadata import HUB_DTYPES, ExportMetadata, UnsupportedExportError
from loopclip.distill.export.onnx_interface import (
    OUTPUT_NAMES,
    accept_any_padding,
    accept_normalized_pixels,
    join_towers,
    rename_output,
)
from loopclip.distill.export.state_dict import write_json_files
from loopclip.distill.export.to_onnx import MAX_PROTOBUF_BYTES, build_export_graph, save_graph
from loopclip.distill.export.to_transformers import build_processor_config
from loopclip.distill.export.tokenizer import write_tokenizer
from loopclip.distill.runs.loading import LoadedModel
from loopclip.models.config import PreprocessConfig
from loopclip.runtime.console import log_info


def write_hub_onnx(loaded: LoadedModel, metadata: ExportMetadata, directory: Path) -> None:
    """Write a graph for each of `metadata.towers` of `loaded`, a graph of both, and their config files."""
    preprocess = metadata.shape.vision.preprocess
    tokenizer: Any = loaded.embedder.tokenizer
    if "vision" in metadata.towers and preprocess.resize_mode == "longest":
        raise UnsupportedExportError(metadata, "its teacher pads images, which CLIP's and SigLIP's processors do not")
    # The model type selects only how transformers.js converts logits to scores: by softmax or by sigmoid.
    architecture = "CLIP" if metadata.logit_bias is None else "Siglip"
    dtype, _ = HUB_DTYPES[metadata.precision]
    config = {
        "model_type": architecture.lower(),
        "projection_dim": metadata.shape.embed_dim,
        "transformers.js_config": {"dtype": dtype},  # its default depends on the device
    }
    write_json_files({"config.json": config}, directory)
    (directory / "onnx").mkdir()
    for tower in metadata.towers:
        graph = build_export_graph(loaded, tower, metadata.precision)
        if tower == "vision":
            accept_normalized_pixels(graph, "pixel_values", preprocess)
            _write_processor_configs(preprocess, architecture, directory)
        else:
            accept_any_padding(graph, "input_ids", np.int64, tokenizer)
            write_tokenizer(tokenizer, directory)
        rename_output(graph, [OUTPUT_NAMES[tower], "pooler_output"])  # CLIP's name and SigLIP's
        save_graph(graph, directory / metadata.get_graph_path(tower), metadata.precision)
    if len(metadata.towers) == 2:
        _write_joint_graph(metadata, directory)


def _write_processor_configs(preprocess: PreprocessConfig, architecture: str, directory: Path) -> None:
    """Write the exact preprocessing beside the graphs, and one with the Lanczos filter where libraries look for it.

    In Node.js, transformers.js antialiases with that filter alone. Aliasing changes an embedding far more than
    the choice between two antialiasing filters does.
    """
    config = build_processor_config(preprocess, architecture) | {"do_resize": True}  # fastembed's default is False
    lanczos_config = config | {"resample": int(Image.Resampling.LANCZOS)}
    write_json_files({"onnx/preprocessor_config.json": config, "preprocessor_config.json": lanczos_config}, directory)


def _write_joint_graph(metadata: ExportMetadata, directory: Path) -> None:
    """Write onnx/model.onnx, which the zero-shot pipeline of transformers.js loads, from the towers' files."""
    _, suffix = HUB_DTYPES[metadata.precision]
    path = directory / "onnx" / f"model{suffix}.onnx"
    if sum(tower_path.stat().st_size for tower_path in path.parent.iterdir()) > MAX_PROTOBUF_BYTES:
        log_info(f"{path.name}, which joins the towers, is not written, because it would exceed 2 GB.")
        return
    vision, text = (onnx.load(directory / metadata.get_graph_path(tower)) for tower in metadata.towers)
    assert metadata.logit_scale is not None
    onnx.save(join_towers(vision, text, metadata.logit_scale, metadata.logit_bias or 0.0), path)
