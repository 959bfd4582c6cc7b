"""A sweep's own targets. Its points are experiments like any other, and have theirs."""

from collections.abc import Callable
from functools import partial

from longhaul.plan.targets import Plan


def sweep_targets(plan: Plan) -> dict[str, Callable[[Plan], list[str]]]:
    """By name. `Plan.run` knows sweeps itself, since a dataset with stages may share the name."""
    return {
        f"{needs.__name__}_{sweep}": partial(_at_each_point, needs, points)
        for sweep, points in plan.sweeps.items()
        for needs in (Plan.train, Plan.infer)
    }


def _at_each_point(
    needs: Callable[[Plan, str], list[str]], points: list[str], plan: Plan
) -> list[str]:
    # With no model, an experiment's stages are its training and its inference.
    each = (needs(plan, p) if p in plan.experiments else plan.results(p) for p in points)
    return [file for files in each for file in files]
