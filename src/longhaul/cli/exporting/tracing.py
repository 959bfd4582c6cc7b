"""From a torch module to an ONNX graph for any batch size, by one of torch's two exporters.

The older records one run, in a tenth of the time. It can miss what a module does without a word,
so it gets only the built-in networks, which the tests hold it to.
"""

import io
import warnings
from contextlib import suppress
from typing import Any

import onnx
import torch
from torch.jit._trace import TracerWarning

from longhaul.cli.exporting.graph import TRACED_BATCH, Graph, examples

OPSET = 18
BATCH = "batch"


@torch.no_grad()
def converted(graph: Graph) -> onnx.ModelProto:
    graph.module.eval()
    proto = None
    if graph.is_built_in:
        with suppress(Exception):  # torch has deprecated it, and the newer does the work too
            proto = _recorded(graph)
    proto = proto or _analysed(graph)
    del proto.graph.value_info[:]
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = BATCH
    return proto


def _recorded(graph: Graph) -> onnx.ModelProto:
    torch.onnx.register_custom_op_symbolic("aten::mT", _transposed, OPSET)  # type: ignore[attr-defined]
    inputs, content = examples(graph.inputs, TRACED_BATCH), io.BytesIO()
    # It only warns where it takes a value of the example, such as its length, for a constant.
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
    # It loses track of the outputs' sides.
    for value, example in zip(proto.graph.output, graph.module(*inputs), strict=True):
        dtype = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, example.shape))
    return proto


def _transposed(graph: Any, matrices: Any) -> Any:
    """For Tensor.mT, which the older exporter lacks."""
    *others, rows, columns = range(matrices.type().dim())
    return graph.op("Transpose", matrices, perm_i=[*others, columns, rows])


def _analysed(graph: Graph) -> onnx.ModelProto:
    from onnxscript import ir, optimizer  # here, because it takes seconds

    # With channels last, the exporter fails where a convolution's result is flattened.
    for weights in graph.module.parameters():
        weights.data = weights.data.clone(memory_format=torch.contiguous_format)
    # Its own optimiser takes x + 1e-20 for x, and so would turn a blank sample into NaN.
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
    # The nodes' notes quote the user's source lines and paths.
    ir.passes.common.ClearMetadataAndDocStringPass()(model)
    proto: onnx.ModelProto = ir.to_proto(model)
    return proto


def _for_any_batch(graph: Graph) -> torch.export.ExportedProgram:
    """Or not at all: torch.onnx alone would settle for the example's size."""
    inputs = examples(graph.inputs, TRACED_BATCH)
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    batch = torch.export.Dim(BATCH)
    for values in inputs:
        shapes[values] = {0: batch}
    try:
        return torch.export.export(graph.module, inputs, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        # This way follows less of Python, but to it len(x) is not a fixed number.
        try:
            return torch.export.export(graph.module, inputs, dynamic_shapes=shapes, strict=True)
        except Exception:
            raise error from None
