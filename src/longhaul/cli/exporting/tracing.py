"""From a torch module to an ONNX graph for any batch size, by one of torch's two exporters.

The TorchScript tracer is ten times faster than `torch.export`, but it can silently miss control
flow. So it is used only for the built-in networks, whose exports are tested.
"""

import io
import warnings
from contextlib import suppress
from typing import Any

import onnx
import torch
from torch.jit._trace import TracerWarning

from longhaul.models.graph import TRACED_BATCH, Graph, examples

OPSET = 18
BATCH = "batch"


@torch.no_grad()
def converted(graph: Graph) -> onnx.ModelProto:
    graph.module.eval()
    proto = None
    if graph.is_traceable:
        with suppress(Exception):  # The tracer is deprecated, and torch.export works too.
            proto = _by_tracing(graph)
    proto = proto or _by_torch_export(graph)
    del proto.graph.value_info[:]
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = BATCH
    return proto


def _by_tracing(graph: Graph) -> onnx.ModelProto:
    torch.onnx.register_custom_op_symbolic("aten::mT", _transposed, OPSET)  # type: ignore[attr-defined]
    inputs, content = examples(graph.inputs, TRACED_BATCH), io.BytesIO()
    # The tracer only warns when it records a value, such as the batch size, as a constant.
    with warnings.catch_warnings(action="error", category=TracerWarning):
        torch.onnx.export(
            graph.module,
            inputs,
            content,  # type: ignore[arg-type]
            input_names=list(graph.inputs),
            output_names=list(graph.outputs),
            dynamic_axes={name: {0: BATCH} for name in (*graph.inputs, *graph.outputs)},
            opset_version=OPSET,
            dynamo=False,
        )
    proto = onnx.load_from_string(content.getvalue())
    # The tracer does not record the outputs' shapes.
    for value, example in zip(proto.graph.output, graph.module(*inputs), strict=True):
        dtype = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, example.shape))
    return proto


def _transposed(graph: Any, matrices: Any) -> Any:
    """For Tensor.mT, which the tracer does not support."""
    *others, rows, columns = range(matrices.type().dim())
    return graph.op("Transpose", matrices, perm_i=[*others, columns, rows])


def _by_torch_export(graph: Graph) -> onnx.ModelProto:
    from onnxscript import ir, optimizer  # here, because it takes seconds

    # With channels last, the exporter fails where a convolution's result is flattened.
    for weights in graph.module.parameters():
        weights.data = weights.data.clone(memory_format=torch.contiguous_format)
    # The exporter's optimiser simplifies x + 1e-20 to x, which would make a blank sample NaN.
    program = torch.onnx.export(
        _for_any_batch(graph),
        input_names=list(graph.inputs),
        output_names=list(graph.outputs),
        opset_version=OPSET,
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    assert program
    model = program.model
    optimizer.inline(model)
    optimizer.fold_constants(model)
    optimizer.remove_unused_nodes(model)
    # The nodes' metadata would reveal the user's source lines and paths.
    ir.passes.common.ClearMetadataAndDocStringPass()(model)
    proto: onnx.ModelProto = ir.to_proto(model)
    return proto


def _for_any_batch(graph: Graph) -> torch.export.ExportedProgram:
    """Fail unless the batch size is dynamic. torch.onnx would silently fix it to the example's."""
    inputs = examples(graph.inputs, TRACED_BATCH)
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    # torch 2.6 cannot prove that a size without a limit is below the largest integer.
    batch = torch.export.Dim(BATCH, max=2**31)
    for values in inputs:
        shapes[values] = {0: batch}
    try:
        return torch.export.export(graph.module, inputs, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        # Strict mode supports less of Python, but it keeps len(x) dynamic.
        try:
            return torch.export.export(graph.module, inputs, dynamic_shapes=shapes, strict=True)
        except Exception:
            raise error from None
