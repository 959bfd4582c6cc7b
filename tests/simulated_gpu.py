"""CUDA's rules on a CPU: tensors say that they are on a GPU, and compute with the CPU's kernels.

It refuses what CUDA refuses: operands on two devices, NumPy's view of a GPU's memory and, in strict
mode, the operations that torch lists as nondeterministic. It notes where the host would wait. It
cannot show what CUDA's own kernels, streams or autocast do, nor NCCL, and takes no lazy layer.
"""

import re
import threading
import traceback
import uuid
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from longhaul.loader import tensors
from longhaul.training import devices, gpus

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)

# By the names in torch's list, a pattern of the operations behind them, and of their arguments.
KERNELS = {
    "AvgPool3d": "avg_pool3d_backward",
    "AdaptiveAvgPool2d": "_adaptive_avg_pool2d_backward",
    "AdaptiveAvgPool3d": "_adaptive_avg_pool3d_backward",
    "AdaptiveMaxPool2d": "adaptive_max_pool2d_backward",
    "MaxPool3d": "max_pool3d_with_indices_backward",
    "FractionalMaxPool": "fractional_max_pool.d_backward",
    "MaxUnpool": "max_unpool",
    "interpolate": r"upsample_(\w*linear|bicubic).d_backward",
    "ReflectionPad": "reflection_pad.d_backward",
    "ReplicationPad": "replication_pad.d_backward",
    "NLLLoss": "nll_loss2d_forward",
    "CTCLoss": "_ctc_loss_backward",
    "EmbeddingBag": "_embedding_bag_backward",
    "put_": r"put_?\.",
    "histc": "histc",
    "bincount": r"bincount\S* int\d+ float",
    "median": r"(nan)?median\.dim",
    "kthvalue": "kthvalue",
    "grid_sample": "grid_sampler_.d_backward",
    "cumsum": r"cumsum\S* (b?float|complex)",
    "scatter_reduce": r"scatter_reduce.* prod",
    "resize_": r"resize_\S* qu?int",
}
DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These take operands on two devices.
ACROSS_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
# The GPU's storages, by address. The references keep an address from being reused. A mark on the
# storage itself would not do, since torch 2.6 lets the garbage collector clear its attributes.
_on_gpu = {}


def listed_by_torch():
    """The patterns of what this torch says that it refuses. Raises if it lists something new."""
    section = torch.use_deterministic_algorithms.__doc__.partition("operations will throw a\n")[2]
    section = section.partition("In addition")[0]
    names = re.findall(r"^ +\* :\w+:`torch\.[\w.]*?(\w+)`", section, re.MULTILINE)
    assert names
    return {KERNELS.get(name) or KERNELS[name[:-2]] for name in names}


def is_on_gpu(value):
    return isinstance(value, torch.Tensor) and _address(value) in _on_gpu


def _address(tensor):
    try:
        return tensor.untyped_storage()._cdata
    except (NotImplementedError, ValueError):  # It is sparse, or a lazy layer's.
        return None


def _leaves(values):
    """Torch's `tree_leaves` would take most of the time."""
    if not isinstance(values, list | tuple):
        return [values]
    return [leaf for each in values for leaf in _leaves(each)]


def _marked(found):
    for each in _leaves(found):
        if isinstance(each, torch.Tensor) and (address := _address(each)):
            _on_gpu[address] = StorageWeakRef(each.untyped_storage())
    return found


def _may_wait(operation):
    """Its result is a number, or its values decide a shape."""
    return not DATA_DEPENDENT.isdisjoint(operation.tags)


def _is_cuda(value):
    if isinstance(value, torch.device):
        return value.type == "cuda"
    return isinstance(value, str) and value.partition(":")[0] == "cuda"


class _Calls(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = options or {}, getattr(function, "__name__", "")
        if name in ("device", "_parse_to"):
            return function(*arguments, **options)
        given = [x for x in _leaves([*arguments, *options.values()]) if isinstance(x, torch.Tensor)]
        on_gpu = any(map(is_on_gpu, given))
        if name == "__get__":
            own = {"device": GPU, "is_cuda": True, "is_cpu": False} if on_gpu else {}
            found = own.get(function.__self__.__name__) if own else None
            return function(*arguments) if found is None else found
        if name == "pin_memory" and not on_gpu:
            return arguments[0].clone()
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, *arguments, **options)
        if name in ("numpy", "__array__") and on_gpu and not options.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        to_gpu = on_gpu if options.get("device") is None else _is_cuda(options["device"])
        if not (on_gpu or to_gpu):
            return function(*arguments, **options)
        on_cpu = [each for each in given if each.ndim and not is_on_gpu(each)]
        if name in ("__getitem__", "__setitem__"):
            if not is_on_gpu(arguments[0]) and any(map(is_on_gpu, _leaves(arguments[1]))):
                raise RuntimeError("indices should be on the same device as the indexed tensor")
            to_gpu = is_on_gpu(arguments[0])
        elif on_cpu and on_gpu and name not in ACROSS_DEVICES:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        is_upload = name in ("tensor", "as_tensor", "new_tensor") and not given
        is_copy = (on_cpu or is_upload) and name not in ACROSS_DEVICES - {"copy_"}
        if name in ("tolist", "numpy") or (is_copy and not options.get("non_blocking")):
            self.gpu.note_wait(name)
        if options.get("device") is not None:
            options = options | {"device": CPU}
        found = function(*arguments, **options)
        if any(found is each for each in given) and name not in ("as_tensor", "asarray"):
            return found
        if name in ("as_tensor", "asarray") and to_gpu != on_gpu:
            return self._copied(found, to_gpu)
        return _marked(found) if to_gpu else found

    def _moved(self, name, tensor, *arguments, **options):
        places = [name] * (name != "to") + [
            GPU if is_on_gpu(each) else CPU if torch.is_tensor(each) else each
            for each in (*arguments, *options.values())
            if isinstance(each, str | torch.device | torch.Tensor)
        ]
        to_gpu = _is_cuda(places[0]) if places else is_on_gpu(tensor)
        arguments, options = tree_map(lambda x: CPU if _is_cuda(x) else x, (arguments, options))
        found = tensor.to(*arguments, **options) if name == "to" else tensor
        if to_gpu == is_on_gpu(tensor):
            return found
        if not options.get("non_blocking"):
            self.gpu.note_wait(f"a copy to the {'GPU' if to_gpu else 'CPU'}")
        return self._copied(found, to_gpu)

    def _copied(self, tensor, to_gpu):
        copy = tensor if torch.nn.parameter.is_lazy(tensor) else tensor.clone()
        if not to_gpu:
            _on_gpu.pop(_address(copy), None)
        return _marked(copy) if to_gpu else copy


class _Kernels(TorchDispatchMode):
    """It sees the backward pass too, and what a call is made of."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        leaves = _leaves([*arguments, *options.values()])
        with torch._C.DisableTorchFunction():
            if not any(map(is_on_gpu, leaves)):
                return operation(*arguments, **options)
            if self.gpu.is_notable(operation):
                self.gpu.examine(operation, leaves)
            found = operation(*arguments, **options)
            return found if any(found is each for each in leaves) else _marked(found)


class SimulatedGpu:
    def __init__(self):
        self.waits, patterns = [], listed_by_torch()
        self._refused = re.compile("|".join(patterns))
        names = re.compile("|".join(re.split(r"\\S\*|\.\*", each)[0] for each in patterns))
        self.is_notable = cache(lambda op: names.match(op.__name__) or _may_wait(op))

    def examine(self, operation, arguments):
        words = [getattr(each, "dtype", each) for each in arguments if each is not None]
        call = " ".join(map(str, [operation.__name__, *words])).replace("torch.", "")
        if self._refused.match(call) and torch.get_deterministic_debug_mode() == 2:
            raise RuntimeError(
                f"{call.partition('.')[0]} does not have a deterministic implementation, but you "
                "set 'torch.use_deterministic_algorithms(True)'."
            )
        is_by_numbers = call.startswith("index.") and " bool" not in call
        if _may_wait(operation) and not is_by_numbers:
            self.note_wait(operation.__name__)

    def note_wait(self, what):
        callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
        own = (__file__, *torch.__path__)
        name = next(each.co_name for each in callers if not each.co_filename.startswith(own))
        self.waits.append(f"{what} in {name}")

    @contextmanager
    def rules(self):
        with _Calls(self), _Kernels(self):
            yield


@contextmanager
def cuda_driver(uuids):
    """Stands in for torch's calls to the driver. It gives the list of the indices that were set."""
    chosen = []
    calls = {
        "init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: len(uuids),
        "get_device_properties": lambda index: SimpleNamespace(uuid=uuids[index]),
        "get_device_name": lambda _: "simulated",
        "is_bf16_supported": lambda **_: True,
        "is_current_stream_capturing": lambda: False,
        "set_device": chosen.append,
        "current_device": lambda: 0,
        "get_rng_state": lambda _: torch.zeros(1),
        "synchronize": lambda *_: None,
        "device": lambda _: nullcontext(),
        "stream": lambda _: nullcontext(),
    } | {name: mock.Mock() for name in ("Stream", "current_stream")}
    with (
        mock.patch.multiple(torch.cuda, **calls),
        mock.patch.object(torch.backends.cuda, "is_built", return_value=True),
        mock.patch.object(gpus, "_reserved", {}) as reserved,
        ExitStack() as undo,
    ):
        undo.callback(tensors._side_stream.cache_clear)
        undo.callback(devices._has_bf16.cache_clear)
        undo.callback(lambda: [each.close() for each in reserved.values()])
        undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        yield chosen


@contextmanager
def simulated_gpu():
    """In this thread, and in those that start meanwhile."""
    _on_gpu.clear()
    gpu, run, group = (
        SimulatedGpu(),
        threading.Thread.run,
        torch._C._group_tensors_by_device_and_dtype,
    )

    def run_by_the_rules(thread):
        with _Calls(gpu):
            run(thread)

    def grouped(lists, *rest):
        place = GPU if is_on_gpu(lists[0][0]) else CPU
        return {(place, dtype): each for (_, dtype), each in group(lists, *rest).items()}

    with (
        cuda_driver([uuid.uuid4()]),
        mock.patch.object(threading.Thread, "run", run_by_the_rules),
        mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped),
        mock.patch.object(torch.Tensor, "record_stream", create=True),
        gpu.rules(),
    ):
        yield gpu
