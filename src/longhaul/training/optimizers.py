"""Builds the optimizers and their parameter groups from the settings."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from longhaul.errors import LonghaulError
from longhaul.training.adam import Adam
from longhaul.training.finetuning import matching
from longhaul.training.model import Model
from longhaul.training.optimizer_settings import OptimizerSettings, ParamGroup
from longhaul.training.settings import TrainSettings
from longhaul.training.tensors import plain_state
from longhaul.usercode import running
from longhaul.usercode.syntax import require_params

Parameters = dict[str, torch.nn.Parameter]


class Optimizer:
    """Wraps a torch optimizer, so that its errors name it and its state resumes exactly."""

    def __init__(self, inner: Any, parameters: Parameters, reference: str | None = None) -> None:
        """`reference` is its name in the config, if it is not the default."""
        self.inner, self.parameters, self.reference = inner, list(parameters.values()), reference
        closure = inspect.signature(inner.step).parameters.get("closure")
        # As LBFGS does, which evaluates the loss several times in a step.
        self.needs_closure = closure is not None and closure.default is closure.empty
        # As the schedule-free optimizers do, whose `eval` gives the model the weights to evaluate.
        self._has_modes = all(callable(getattr(inner, mode, None)) for mode in ("train", "eval"))
        if self._has_modes:
            with self._errors():
                inner.train()

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        if not self._has_modes:
            yield
            return
        # The way back may round, and how often it is taken must not change the training.
        live = [each.detach().clone() for each in self.parameters]
        with self._errors():
            self.inner.eval()
        yield
        with self._errors():
            self.inner.train()
        for parameter, values in zip(self.parameters, live, strict=True):
            parameter.detach().copy_(values)

    def step(self, scaler: torch.GradScaler, closure: Callable[[], torch.Tensor]) -> None:
        if not self.needs_closure and all(each.grad is None for each in self.parameters):
            return  # The scaler would fail to find a gradient to check.
        with self._errors():
            scaler.step(self.inner, *[closure] * self.needs_closure)

    def state_dict(self) -> Any:
        with self._errors():
            return plain_state(self.inner.state_dict(), self.reference or "AdamW")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._errors():
            self.inner.load_state_dict(state)
        if not isinstance(self.inner, torch.optim.Optimizer):
            return
        # Torch casts what it loads to the parameter's dtype, which rounds float64 and integers.
        parameters = [p for group in self.inner.param_groups for p in group["params"]]
        for index, stored in state.get("state", {}).items():
            for name, value in stored.items() if isinstance(index, int) else ():
                loaded = self.inner.state[parameters[index]]
                if isinstance(value, torch.Tensor) and loaded[name].dtype != value.dtype:
                    loaded[name] = value.to(loaded[name].device)

    def _errors(self) -> AbstractContextManager[None]:
        return running.user_errors(self.reference) if self.reference else nullcontext()


def build_optimizers(model: Model, settings: TrainSettings, label: str) -> list[Optimizer]:
    """`label` is the place of `settings` in the config, for errors."""
    every = dict(model.named_parameters())
    left = {name: p for name, p in every.items() if p.requires_grad}
    is_complex = any(p.is_complex() for p in left.values())
    if is_complex and settings.precision == "fp16":
        raise LonghaulError(
            f"{label}.precision is fp16, whose loss scaler cannot take the model's complex "
            "weights. Set it to float32."
        )
    group_of: dict[str, ParamGroup] = {}
    for number, group in enumerate(settings.param_groups or ()):
        where = f"{label}.param_groups[{number}]"
        matched = matching(every, group.match or ["*"], f"{where}.match")
        if group.max_ndim is not None:
            matched = {name for name in matched if every[name].ndim <= group.max_ndim}
        if not matched:
            raise LonghaulError(f"{where} matches no parameter with so few axes. Raise max_ndim.")
        if matched <= group_of.keys():
            raise LonghaulError(
                f"{where} matches only parameters that earlier groups have. The first match "
                "counts, so move it up."
            )
        group_of = dict.fromkeys(matched, group) | group_of

    if not settings.optimizer:
        if isinstance(settings.schedule, str) and not (group_of or is_complex):
            return [Optimizer(Adam(list(left.values()), settings.lr, settings.weight_decay), left)]
        groups, decay = _groups(left, group_of), settings.weight_decay
        inner = torch.optim.AdamW(groups, settings.lr, weight_decay=decay, fused=not is_complex)
        _check_group_options(inner, left, group_of, label)
        return [Optimizer(inner, left)]

    optimizers = []
    for number, spec in enumerate(settings.optimizer):
        where = f"{label}.optimizer[{number}]"
        matched = matching(every, spec.match or ["*"], f"{where}.match")
        own = {name: left.pop(name) for name in list(left) if name in matched}
        if not own:
            raise LonghaulError(f"{where} has no parameter left to train. Correct its match.")
        optimizers.append(_build(spec, own, group_of, settings, label))
    if left:
        raise LonghaulError(
            f"{label}.optimizer leaves out {next(iter(left))}. Add it to a match, or list it "
            "under train.freeze."
        )
    return optimizers


def _build(
    spec: OptimizerSettings,
    parameters: Parameters,
    group_of: Mapping[str, ParamGroup],
    settings: TrainSettings,
    label: str,
) -> Optimizer:
    shared = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if running.takes_any_keyword(target := running.load(spec)):
        spec = spec.model_copy(update={"params": shared | spec.params})
    else:
        for name, value in shared.items():
            is_set = value != TrainSettings.model_fields[name].default
            if is_set and not running.takes(target, name):
                raise LonghaulError(
                    f"{label}.{name} is set, and {spec.name} takes none. Remove it."
                )
    inner = running.build(spec, _groups(parameters, group_of), **shared)
    if not all(hasattr(inner, name) for name in ("param_groups", "step", "state_dict")):
        raise LonghaulError(
            f"{spec.name} gave something {running.kind_of(inner)}. Name a subclass of "
            "torch.optim.Optimizer, or a function that takes the parameter groups and returns one."
        )
    _check_group_options(inner, parameters, group_of, label)
    optimizer = Optimizer(inner, parameters, spec.name)
    is_alone = len(settings.optimizer or ()) == 1
    if optimizer.needs_closure and (settings.precision == "fp16" or not is_alone):
        raise LonghaulError(
            f"{label}: {spec.name} needs a closure, so it cannot be used with fp16 or beside "
            "another optimizer. Remove those."
        )
    return optimizer


def _groups(parameters: Parameters, group_of: Mapping[str, ParamGroup]) -> list[dict[str, Any]]:
    """The parameters that no group matches come first, so `lr` in the history is theirs."""
    groups: dict[int, dict[str, Any]] = {id(None): {"params": []}}
    for name, parameter in parameters.items():
        group = group_of.get(name)
        if group and id(group) not in groups:
            own = group.model_dump(include={"lr", "weight_decay"}, exclude_none=True)
            groups[id(group)] = {"params": [], **own, **group.params}
        groups[id(group)]["params"].append(parameter)
    return [group for group in groups.values() if group["params"]]


def _check_group_options(
    inner: Any, parameters: Parameters, group_of: Mapping[str, ParamGroup], label: str
) -> None:
    """Torch silently ignores a group's option that the optimizer does not have."""
    given = [key for group in _groups(parameters, group_of) for key in group if key != "params"]
    if defaults := getattr(inner, "defaults", None):
        require_params(f"{label}.param_groups: {type(inner).__name__}", given, list(defaults))
