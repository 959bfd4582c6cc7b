"""Checking a list of preparation steps as a whole."""

from collections.abc import Iterable

from longhaul import registry
from longhaul.models.stage_step import StageStep
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.step import Step


def order_fault(stored: tuple[Step, ...], while_loading: tuple[Step, ...] = ()) -> str | None:
    for step in stored:
        if step.varies_by_epoch:
            return (
                f"has fresh noise in its {step.step} step, but stored samples cannot change. Move "
                "the step to an experiment's while_loading"
            )
    steps = (*stored, *while_loading)
    faults = (spec.hooks.order_fault(steps) for spec in registry.models_for(steps))
    return first_fault(faults) or _stage_fault(steps)


def geometry_fault(steps: tuple[Step, ...], geometry: Geometry) -> str | None:
    return first_fault(
        spec.hooks.geometry_fault(steps, geometry) for spec in registry.models_for(steps)
    )


def first_fault(faults: Iterable[str | None]) -> str | None:
    return next(filter(None, faults), None)


def _stage_fault(steps: tuple[Step, ...]) -> str | None:
    """Each stage runs once, before the steps that read its outputs."""
    done: set[str] = set()
    for step in steps:
        if role := next((role for role in step.tasks() if role not in done), None):
            kinds = (kind for spec in registry.models_for(steps) for kind in spec.steps)
            makers = (k.STAGE.name for k in kinds if issubclass(k, StageStep) and role == k.ROLE)
            return f"has a {step.step} step with no {next(makers, role)} step before it. Add one"
        if isinstance(step, StageStep):
            if step.ROLE in done:
                return f"has two {step.step} steps. Keep one"
            done.add(step.ROLE)
    return None
