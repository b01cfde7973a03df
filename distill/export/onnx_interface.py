"""Giving a tower's ONNX graph the input and outputs that another library expects, and joining two towers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper

from loopclip.distill.export.onnx_graph import GraphBuilder
from loopclip.models.config import PreprocessConfig

OUTPUT_NAMES = {"vision": "image_embeds", "text": "text_embeds"}  # as in transformers' CLIP


def accept_normalized_pixels(model: onnx.ModelProto, input_name: str, preprocess: PreprocessConfig) -> None:
    """Replace the input of the image tower `model`, pixels in [0, 1], by normalized pixels named `input_name`."""
    graph = GraphBuilder(input_name, np.float32, [3, preprocess.size, preprocess.size], "input.")
    mean, std = np.array([preprocess.mean, preprocess.std])[:, :, None, None]
    graph.add_node("Add", graph.add_node("Mul", input_name, std), mean)
    _prepend_graph(model, graph)


def accept_any_padding(model: onnx.ModelProto, input_name: str, dtype: type, tokenizer: Any) -> None:
    """Replace the input of the text tower `model` by `input_name` [B, any length], padded as `tokenizer` pads it.

    Other libraries pad only to the longest text of a batch, pad CLIP's texts with its end token instead of 0,
    and may truncate a long text after its end token was appended.
    """
    graph = GraphBuilder(input_name, dtype, ["sequence"], "input.")
    add_node = graph.add_node
    short_tokens, long_tokens, other_long_tokens = tokenizer(["", "a " * 600, "b " * 600]).tolist()
    context_length = len(short_tokens)
    pad_id = short_tokens[-1]
    end_id = long_tokens[-1]
    positions = np.arange(context_length)
    tokens = add_node("Cast", input_name, to=onnx.TensorProto.INT64)
    tokens = add_node("Slice", add_node("Pad", tokens, [0, 0, 0, context_length], pad_id), [0], [context_length], [1])
    if tokenizer.pad_token_id is None:  # tokenizer_config.json then names the end token as the padding token
        is_end = add_node("Where", add_node("Equal", tokens, end_id), 1.0, 0.0)
        is_after_end = add_node("Greater", add_node("CumSum", is_end, 1, exclusive=1), 0.0)
        tokens = add_node("Where", is_after_end, pad_id, tokens)
    if end_id == other_long_tokens[-1]:  # the tokenizer appends an end token
        is_padding = add_node("Equal", tokens, pad_id)
        is_truncated_end = add_node("And", add_node("Not", is_padding), positions == context_length - 1)
        add_node("Where", is_truncated_end, end_id, tokens)
    _prepend_graph(model, graph)


def _prepend_graph(model: onnx.ModelProto, prefix: GraphBuilder) -> None:
    """Feed the last node of `prefix` into `model`, in place. `compose.merge_models` would copy every weight."""
    prefix_graph = prefix.model.graph
    prefix_graph.node[-1].output[0] = model.graph.input[0].name
    model.graph.input[0].CopyFrom(prefix_graph.input[0])
    model.graph.initializer.extend(prefix_graph.initializer)
    for index, node in enumerate(prefix_graph.node):
        model.graph.node.insert(index, node)


def rename_output(model: onnx.ModelProto, output_names: Sequence[str]) -> None:
    """Replace the output of `model` by a copy under each of `output_names`."""
    output = model.graph.output.pop()
    for name in output_names:
        model.graph.node.append(helper.make_node("Identity", [output.name], [name], f"output.{name}"))
        model.graph.output.append(helper.make_value_info(name, output.type))


def join_towers(vision: onnx.ModelProto, text: onnx.ModelProto, scale: float, bias: float) -> onnx.ModelProto:
    """Return a graph with the outputs of transformers' CLIPModel. `vision` and `text` are modified."""
    graph = helper.make_graph([], "towers", [], [])
    for tower, model in (("text", text), ("vision", vision)):
        compose.add_prefix_graph(model.graph, f"{tower}.", rename_inputs=False, rename_outputs=False, inplace=True)
        # Both towers have a second output named pooler_output.
        graph.node.extend(node for node in model.graph.node if "pooler_output" not in node.output)
        graph.initializer.extend(model.graph.initializer)
        graph.input.extend(model.graph.input)
        graph.output.append(model.graph.output[0])
        for value in (graph.input[-1], graph.output[-1]):
            value.type.tensor_type.shape.dim[0].dim_param = f"{tower}_batch"
    graph.initializer.append(helper.make_tensor("logit_bias", onnx.TensorProto.FLOAT, [], [bias]))
    for name, first, second in (("logits_per_image", "vision", "text"), ("logits_per_text", "text", "vision")):
        inputs = [OUTPUT_NAMES[first], OUTPUT_NAMES[second], "logit_bias"]
        graph.node.append(helper.make_node("Gemm", inputs, [name], name, alpha=scale, transB=1))
        shape = [f"{first}_batch", f"{second}_batch"]
        graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    return helper.make_model(
        graph, opset_imports=text.opset_import, ir_version=text.ir_version, producer_name="loopclip"
    )
