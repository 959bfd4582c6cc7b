"""The stage interface, and the declarations of the built-in stages.

The plan, the rules, the runner and the maintenance commands learn how to treat a stage from its
declaration. Use `longhaul.registry` to look one up: it also knows the stages that models bring.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One kind of task. Its name is hashed into keys, and is its folder in the store."""

    name: str
    summary: str  # one sentence
    # "module:function". It takes a `Job` and returns an `Outcome`. Only the job imports it.
    run: str
    # Raise it when the same settings and inputs come to give another result. Nothing else about
    # an upgrade changes a key. The new number must be above all of the stage's scoped versions.
    version: int = 1
    # Higher versions for some tasks only, by `Task.scope`, so that the others need not run again.
    scoped_versions: Mapping[str, int] = field(default_factory=dict)
    # Its tasks' scope is their model's name, and `ModelSpec.stage_versions` has those versions.
    versioned_by_model: bool = False
    # "module:Class", if one class describes all the settings of its tasks.
    settings: str | None = None
    # The roles that its inputs may have, as glob patterns.
    inputs: tuple[str, ...] = ()
    # The main files that it writes in its task's folder, as glob patterns.
    outputs: tuple[str, ...] = ()
    # The outputs of a model's stage are copied to results/<dataset><suffix>/, if it has a suffix.
    results_suffix: str | None = None

    # It runs where Snakemake runs, and is never submitted to a cluster.
    local: bool = False
    # It may have several ranks and nodes.
    distributed: bool = False
    # It may have a GPU. Unless it is distributed, it gets at most one.
    uses_gpu: bool = False
    # It starts its own ranks and container, so the runner must not.
    launches_itself: bool = False
    # Its outputs may be moved to another folder. A user's command may have recorded their paths.
    relocatable: bool = True
    # Its key decides its outputs, up to rounding. If not, later tasks record their digest, and
    # are outdated when that changes: see `longhaul.store.staleness`.
    deterministic: bool = True
    # A task may reuse files of an earlier task of the same name, so `gc` keeps those until then.
    reuses_earlier_tasks: bool = False
    # It writes its shards through the store's pool of parts.
    writes_parts: bool = False
    # A finished task that differs only in layout settings can be copied instead of running.
    copies_other_layout: bool = False
    # It keeps a training checkpoint, whose step `longhaul status` shows.
    has_checkpoint: bool = False


FILES = "files.*"  # a dataset's files, each by its name in the config
# Scopes of `train`: a user's model with a user's loss, and any model with a user's `fresh` step.
USER_LOSS, AUGMENTED = "user_loss", "augmented"
# A scope of `infer`: a user's model whose outputs are scored by correlation.
REGRESSION = "regression"
BEST, LAST = "model.pt", "last.pt"
SHARDS = ("manifest.json", "*.h5")

# In the order of listings. tests/workflow/test_stage_versions.py guards the versions.
_BUILT_IN = (
    Stage(
        name="download",
        summary="Fetch a file, a list of files, a git checkout or a reference dataset.",
        run="longhaul.stages.download:run",
        inputs=("list", "reference"),
        outputs=("*",),
        local=True,  # Compute nodes often have no internet.
        deterministic=False,
        reuses_earlier_tasks=True,
    ),
    Stage(
        name="simulate",
        summary="Generate a file with a model's simulation.",
        run="longhaul.stages.simulate:run",
        outputs=("files/*",),
    ),
    Stage(
        name="decompress",
        summary="Unpack an archive or a compressed file.",
        run="longhaul.stages.decompress:run",
        inputs=("file",),
        outputs=("files/*",),
    ),
    Stage(
        name="prepare",
        summary="Read a dataset's files as samples, and apply its steps.",
        run="longhaul.stages.prepare:run",
        version=4,
        scoped_versions={"scan": 5, "misread": 5},
        settings="longhaul.config.dataset:Recipe",
        inputs=("*",),  # files or samples, and the tasks that its steps ask for
        outputs=SHARDS,
        reuses_earlier_tasks=True,
        writes_parts=True,
    ),
    Stage(
        name="shard",
        summary="Split the samples, and write them as HDF5 shards.",
        run="longhaul.stages.shard:run",
        version=3,
        inputs=("samples",),
        outputs=SHARDS,
        reuses_earlier_tasks=True,
        writes_parts=True,
    ),
    Stage(
        name="join",
        summary="Join the shards of an experiment's datasets.",
        run="longhaul.stages.join:run",
        inputs=("samples *",),
        outputs=SHARDS,
        reuses_earlier_tasks=True,
        writes_parts=True,
    ),
    Stage(
        name="export",
        summary="Publish shards as a reference dataset, with checksums and provenance.",
        run="longhaul.stages.export:run",
        inputs=("samples",),
        outputs=SHARDS,
        local=True,  # It only links the shards.
    ),
    Stage(
        name="train",
        summary="Train a model on shards.",
        run="longhaul.stages.train:run",
        version=2,
        versioned_by_model=True,
        scoped_versions={USER_LOSS: 3, AUGMENTED: 4},
        inputs=("samples", "init_from"),
        outputs=(BEST, LAST, "history.csv"),
        distributed=True,
        uses_gpu=True,
        deterministic=False,
        reuses_earlier_tasks=True,
        copies_other_layout=True,
        has_checkpoint=True,
    ),
    Stage(
        name="infer",
        summary="Run a trained model on a dataset, and score its predictions.",
        run="longhaul.stages.infer:run",
        versioned_by_model=True,
        scoped_versions={REGRESSION: 2},
        inputs=("*",),  # the model and the samples, and the tasks that it is scored against
        outputs=("predictions.h5", "metrics.json", "reconstruction.png"),
        uses_gpu=True,
        deterministic=False,
    ),
    Stage(
        name="run",
        summary="Run a user's shell commands.",
        run="longhaul.stages.run:run",
        inputs=("*",),  # the placeholders in its commands
        outputs=("files/*",),
        distributed=True,
        uses_gpu=True,
        launches_itself=True,
        relocatable=False,
        deterministic=False,
    ),
    Stage(
        name="success",
        summary="Check the success conditions of a task or file.",
        run="longhaul.stages.success:run",
        inputs=("*",),  # its subject, and the subject's code
        local=True,  # A check is not worth a wait in the queue.
    ),
)
BUILT_IN: Mapping[str, Stage] = {stage.name: stage for stage in _BUILT_IN}
