"""Building a model's ONNX file with its metadata, and explaining the exporter's errors."""

import io
import json
import logging
import shlex
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import onnx

from longhaul import __version__
from longhaul.cli.exporting.graph import graph_of
from longhaul.cli.exporting.tracing import BATCH, converted
from longhaul.durable import file_digest
from longhaul.errors import LonghaulError
from longhaul.models.graph import Graph
from longhaul.prepare.samples import FRAMES
from longhaul.store.versions import stamp
from longhaul.trained import TrainedModel, UnnamedCodeError, load_model

PRODUCER, VERSION = "longhaul", 1
LONGEST_CAUSE = 200


def exported(source: Path, code: Sequence[str], *, allow_edited: bool) -> tuple[bytes, list[str]]:
    """The file's content, and a summary of its inputs and outputs."""
    model = load_model(source, code, allow_edited=allow_edited)
    try:
        graph = graph_of(model)
        _require_fit(graph)
        with _quietly():
            proto = converted(graph)
            proto.producer_name, proto.producer_version = PRODUCER, __version__
            proto.doc_string = " ".join(graph.notes)
            onnx.helper.set_model_props(proto, _metadata(model, graph, source))
            content = proto.SerializeToString()
            onnx.checker.check_model(content, full_check=True)
    except UnnamedCodeError as error:
        raise LonghaulError(
            f"{source} needs the code {error.reference}, which is run only if you allow it. If "
            f"you trust it, add --code {shlex.quote(error.reference)}, in the project's folder."
        ) from None
    except LonghaulError as error:
        raise LonghaulError(f"{source} cannot be exported. {error}") from None
    except Exception as error:  # the exporter raises almost anything
        raise LonghaulError(
            f"{source} cannot be exported: {_cause(error)}. Keep forward to torch operations that "
            "ONNX has, with no NumPy and no branch on a tensor's values or on the batch's size; "
            "or use load_model from Python."
        ) from None
    lines = [_describe("input ", value) for value in proto.graph.input]
    lines += [_describe("output", value) for value in proto.graph.output]
    return content, [*lines, *graph.notes]


def is_an_export(path: Path) -> bool:
    with suppress(Exception):  # protobuf's own, for a file of any other kind
        return bool(
            onnx.load(path, format="protobuf", load_external_data=False).producer_name == PRODUCER
        )
    return False


def _require_fit(graph: Graph) -> None:
    size = sum(values.nbytes for values in graph.module.state_dict().values())
    if size >= onnx.checker.MAXIMUM_PROTOBUF:
        raise LonghaulError("Its weights are over the 2 GB of one ONNX file. Train a smaller one.")


def _metadata(model: TrainedModel, graph: Graph, source: Path) -> dict[str, str]:
    origin = model.origin
    geometry = origin.known_geometry.stated
    if len(origin.raw_frame_shape) > 1 and origin.pixel_size_m:
        geometry["pixel_size_m"] = origin.pixel_size_m
    record = stamp("onnx", VERSION) | {
        "takes": "raw" if graph.takes_raw_frames else "prepared",
        "raw_frame_shape": origin.raw_frame_shape,
        "frame_steps": origin.frame_steps if FRAMES in graph.inputs else (),
        "geometry": geometry,
        "complex_outputs": graph.complex_outputs,
        "model": model.settings.model_dump(mode="json"),
        "epoch": model.epoch,
        "source_sha256": file_digest(source),
    }
    return {
        key: each if isinstance(each, str) else json.dumps(each) for key, each in record.items()
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns, logs, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(level)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    first = (str(error).strip() or type(error).__name__).splitlines()[0]
    if "Constraints violated" in first:
        return "it works for only some batch sizes"
    if "data-dependent" in first:
        return "what it does depends on a tensor's values"
    return first.split(". ")[0][:LONGEST_CAUSE].rstrip(".: ")


def _describe(role: str, value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    sides = [BATCH, *(str(side.dim_value or "any") for side in tensor.shape.dim[1:])]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return f"  {role} {value.name}: {dtype}, {'×'.join(sides)}"
