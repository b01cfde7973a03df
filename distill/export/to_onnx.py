"""--format onnx: a graph for each tower, in fp32, fp16 or int8."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopclip.bank.store.manifest import TRAIN
from loopclip.distill.export.metadata import ExportMetadata, ExportPrecision, TowerName
from loopclip.distill.export.onnx_graph import OPSET, STEM_WEIGHT_NAME, build_text_graph, build_vision_graph
from loopclip.distill.export.quantization import quantize_tower_gptq
from loopclip.distill.export.to_open_clip import write_tokenizer_directory
from loopclip.distill.init.weight_tying import merge_deltas
from loopclip.distill.runs.loading import LoadedModel
from loopclip.models.towers import VisionTower
from loopclip.runtime.errors import UserError
from loopclip.runtime.seeding import derive_seed, sample_rows

CALIBRATION_IMAGE_COUNT = 32
MAX_PROTOBUF_BYTES = 2**31 - 2**24  # protobuf's 2 GiB limit, less a margin for the graph


def write_onnx(loaded: LoadedModel, metadata: ExportMetadata, directory: Path) -> None:
    """Write each of `metadata.towers` of `loaded` into `directory`, with the tokenizer."""
    if "text" in metadata.towers:
        write_tokenizer_directory(loaded, metadata, directory / "tokenizer")
    for tower in metadata.towers:
        graph = build_export_graph(loaded, tower, metadata.precision)
        save_graph(graph, directory / metadata.get_graph_path(tower), metadata.precision)


def build_export_graph(loaded: LoadedModel, tower: TowerName, precision: ExportPrecision) -> onnx.ModelProto:
    """Build the fp32 graph of `tower` of `loaded`, prepared for `save_graph` to convert it to `precision`."""
    student = loaded.embedder.model
    for_int8 = precision == "int8"
    if tower == "vision":
        vision_tower = merge_deltas(student.visual)  # quantizers need each matrix as one constant
        if for_int8:
            vision_tower = _quantize_on_training_images(vision_tower, loaded)
        return build_vision_graph(vision_tower, for_int8)
    if student.text:
        return build_text_graph(student.text, for_int8)
    assert loaded.embedder.tokenizer is not None
    return _trace_text_tower(student.frozen_text, loaded.embedder.tokenizer(["a", "a dog"]))


def _quantize_on_training_images(tower: VisionTower, loaded: LoadedModel) -> VisionTower:
    """Apply GPTQ to `tower`. Without training images it is returned unchanged, and onnxruntime rounds to nearest."""
    bank = loaded.try_open_bank()
    if bank is None or not bank.revision.splits.get(TRAIN):
        return tower
    rows = sample_rows(bank.get_split_rows(TRAIN), CALIBRATION_IMAGE_COUNT, derive_seed(0, "rounding"))
    return quantize_tower_gptq(tower, torch.cat(list(loaded.embedder.iterate_image_batches(bank, rows))))


def save_graph(model: onnx.ModelProto, path: Path, precision: ExportPrecision) -> None:
    """Convert the fp32 `model` to `precision`, and write it to `path`."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.float16 import convert_float_to_float16

    is_large = sum(len(weight.raw_data) for weight in model.graph.initializer) > MAX_PROTOBUF_BYTES
    with _suppress_warnings():
        if precision == "int8":
            # The stem stays fp32. Its filters cancel a patch's mean color, which they no longer do once quantized.
            stem_nodes = [node.name for node in model.graph.node if STEM_WEIGHT_NAME in node.input]
            # Weights get 7 bits: without VNNI, a CPU adds pairs of products in 16 bits, which 8-bit weights overflow.
            quantize_dynamic(
                model, path, ["MatMul", "Gather"], per_channel=True, reduce_range=True, nodes_to_exclude=stem_nodes
            )
            return
        if precision == "fp16":
            model = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=is_large)
        onnx.save(model, path, save_as_external_data=is_large, location=f"{path.name}.data")


class _NormalizedTextTower(nn.Module):
    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, tokens: Tensor) -> Tensor:
        return F.normalize(self.tower(tokens)[0], dim=1)


def _trace_text_tower(tower: nn.Module, example_tokens: Tensor) -> onnx.ModelProto:
    """Export `tower`, a teacher's text tower that has no converter, with `torch.onnx.export`."""
    from onnxscript.optimizer import optimize

    try:
        with _suppress_warnings():
            program: Any = torch.onnx.export(
                _NormalizedTextTower(tower).eval(),
                (example_tokens,),
                input_names=["tokens"],
                output_names=["embeddings"],
                dynamic_shapes=[{0: "batch"}],
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        advice = "Use --towers vision, or --format safetensors."
        raise UserError(f"ONNX cannot express this text tower: {str(error)[:300]} {advice}") from error
    # Constant-fold the transposes of large weights too, because quantizers need constant inputs.
    optimize(program.model, input_size_limit=MAX_PROTOBUF_BYTES, output_size_limit=MAX_PROTOBUF_BYTES)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    model = program.model_proto
    del model.graph.value_info[:]  # traced shapes, which onnx's shape inference may contradict
    return model


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Silence the ONNX tools, which warn of operators that we do not use and of errors that the export measures."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
