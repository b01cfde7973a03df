"""--format immich: the files that Immich's machine-learning service reads for a smart search model.

The layout follows machine-learning/immich_ml/models/clip in github.com/immich-app/immich.
"""

from pathlib import Path
from typing import Any

import numpy as np

from loopclip.distill.export.metadata import ExportMetadata, UnsupportedExportError
from loopclip.distill.export.onnx_interface import accept_any_padding, accept_normalized_pixels
from loopclip.distill.export.state_dict import require_both_towers, write_json_files
from loopclip.distill.export.to_onnx import build_export_graph, save_graph
from loopclip.distill.export.tokenizer import write_tokenizer
from loopclip.distill.runs.loading import LoadedModel


def write_immich(loaded: LoadedModel, metadata: ExportMetadata, directory: Path) -> None:
    """Write both towers of `loaded` into `directory`, or raise `UnsupportedExportError` if Immich cannot run them."""
    require_both_towers(metadata)
    preprocess = metadata.shape.vision.preprocess
    if preprocess.resize_mode == "longest" or preprocess.resize != preprocess.size:
        cause = "its teacher pads images or resizes to more than it crops, and Immich does neither"
        raise UnsupportedExportError(metadata, cause)
    tokenizer: Any = loaded.embedder.tokenizer
    for tower in metadata.towers:
        path = directory / metadata.get_graph_path(tower)
        path.parent.mkdir()
        graph = build_export_graph(loaded, tower, metadata.precision)
        if tower == "vision":
            accept_normalized_pixels(graph, "image", preprocess)
        else:
            accept_any_padding(graph, "text", np.int32, tokenizer)
            write_tokenizer(tokenizer, path.parent)
        save_graph(graph, path, metadata.precision)
    # text_cfg has no tokenizer_kwargs: tokenizer.json cleans texts itself, and Immich's cleaning would delete "_".
    config = {"embed_dim": metadata.shape.embed_dim, "text_cfg": {"context_length": tokenizer.context_length}}
    preprocess_config = preprocess.model_dump(exclude={"resize", "rounds_down"})
    write_json_files({"config.json": config, "visual/preprocess_cfg.json": preprocess_config}, directory)
