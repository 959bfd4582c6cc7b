"""The class of every setting, stated by hand. test_classes.py holds the product to it.

Keys are as in tests/settings.py. A case changes one key of one of the studies in studies.py, after
setting those in `given`. There, `*` is the first name and `[]` the last item.
"""

from dataclasses import dataclass, field
from typing import Any

from tests.config.studies import STAGE

# It changes the keys of just these stages.
DECIDES = "decides"
# It changes no key and no bit.
FREE = "free"
# It changes no key, and the receipt records it.
ROUNDING = "rounding"
# It changes the keys of the stages that write the files, and no later bit. Receipts record it.
LAYOUT = "layout"
# It changes the key of a success check, and no other key or bit.
CHECKS = "checks"


@dataclass(frozen=True)
class Case:
    effect: str
    study: str
    key: str
    value: Any
    stages: str = ""
    given: dict = field(default_factory=dict)
    of: str | None = None  # the dataset, where it is not the first


def cases(effect, studies, group, values, stages="", given=None, of=None):
    return [
        Case(effect, study, f"{group}.{key}".lstrip("."), value, stages, given or {}, of)
        for study in studies.split()
        for key, value in values.items()
    ]


def decides(stages, study, group, values, given=None):
    return cases(DECIDES, study, group, values, stages, given)


def of_kind(stages, study, group, kind, base, values):
    """`group` is first replaced by `base`, as its only item if it is a list."""
    given = {group.removesuffix("[]"): [base] if group.endswith("[]") else base}
    return decides(stages, study, f"{group}({kind})", values, given)


DATASET, FILE, FIELD = "datasets.*", "datasets.*.files.*", "datasets.*.fields.*"
EXPERIMENT, COMMANDS = "experiments.*", "experiments.*(commands)"
MODELS = "scan crystals cells own"

TRAIN_ON = "train infer"
SHARD_ON = f"shard export {TRAIN_ON}"
PREPARE_ON = f"prepare {SHARD_ON}"
RECONSTRUCT_ON = f"reconstruct {PREPARE_ON}"
DOWNLOAD_ON = f"download decompress {RECONSTRUCT_ON}"

ELSEWHERE = "https://example.org/other"
OTHER_CODE = {"name": "own.py:other", "params": {"gain": 2}, "code": ["tool.txt"], "version": "2"}


def source(group, study, stages, from_a_path, *, here, same, other):
    """`here` is a path; `same` has its bytes, and `other` has not."""
    unpinned = {f"{group}.sha256": None}
    local = {group: {"path": here}}
    pins = {"sha256": "a" * 64, "sha1": "a" * 40, "md5": "a" * 32}
    free = {name: f"${study}_{name}" for name in ("size", "sha1", "md5")}
    free |= {"url": ["$server/gone", f"${study}_mirror"], "token_env": "STUDY_TOKEN"}
    return [
        *cases(FREE, study, group, free | {"retries": 0, "timeout_s": 30}),
        *cases(LAYOUT, study, group, {"confirm": True}, "download"),
        *decides(stages, study, group, pins | {"url": ELSEWHERE}, unpinned),
        *cases(FREE, study, group, {"path": same}, given=local),
        *decides(from_a_path, study, group, {"path": other}, local),
    ]


def files():
    def simulated(name, values):
        stages = f"simulate {PREPARE_ON}"
        return of_kind(stages, "cells", f"{FILE}.simulate", name, {"name": name}, values)

    paths = {"here": "scan.npz", "same": "copy/scan.npz", "other": "later.npz"}
    exports = {"here": "export", "same": "copy/export", "other": "other_export"}
    imported = "download shard export"
    return [
        *source(FILE, "scan", DOWNLOAD_ON, f"decompress {RECONSTRUCT_ON}", **paths),
        *source(f"{DATASET}.reference", "reference", imported, imported, **exports),
        *cases(FREE, "scan", FILE, {"max_expanded_gb": 1, "max_members": 9}),
        *cases(FREE, "crystals", FILE, {"connections": 1}),
        *decides(f"download decompress {PREPARE_ON}", "crystals", FILE, {"list": False}),
        *decides(f"download {PREPARE_ON}", "crystals", FILE, {"limit": 5}),
        *decides(f"download {PREPARE_ON}", "crystals", DATASET, {"allow_missing": 1}),
        *simulated(
            "ptychography", {"grid": 9, "step_px": 2, "frame_px": 16, "photons": 9, "seed": 1}
        ),
        *simulated(
            "crystals", {"count": 9, "size": 16, "diameter": [0.3, 0.5], "phase_rad": 2, "seed": 1}
        ),
        *simulated("cells", {"count": 9, "size": 9, "noise": 1, "seed": 1}),
    ]


def fields():
    def masks(kind, base):
        values = {"mask.file": "g", "mask.member": "b", "mask.array": "b", "mask.marks": "good"}
        given = {
            f"{DATASET}.fields": {"frames": base | {"mask": {"file": "f"}}, "b": {"file": "f"}}
        }
        values |= {"mask": "none"}
        return decides(PREPARE_ON, "cells", f"{FIELD}({kind})", values, TWINS | given)

    def alone(kind, name, base, values, **others):
        given = TWINS | {f"{DATASET}.fields": {name: base} | others}
        return decides(PREPARE_ON, "cells", f"{FIELD}({kind})", values, given)

    array, members = {"file": "f"}, {"file": "f", "members": "*"}
    of_images = {"file": "g", "members": "a*", "array": "a", "crops": "g", "channels": 3}
    runs = {"file": "f", "run_lengths": "all"}
    return [
        *decides(RECONSTRUCT_ON, "scan", f"{FIELD}(array)", {"member": "b", "sample_axes": 2}),
        *alone("array", "frames", array, {"file": "g", "array": "a"}),
        *alone("array", "positions", array, {"axes": ["y", "-x"], "unit": "um"}),
        *alone("members", "image", members, of_images | {"ragged": True}),
        *alone("run_lengths", "label", runs, {"file": "g", "member": "a", "run_lengths": 3}),
        *alone("raster", "positions", {"raster_step_px": 1}, {"raster_step_px": 2}, frames=array),
        *masks("array", array),
        *masks("members", members),
        *decides(PREPARE_ON, "own", f"{DATASET}.python", OTHER_CODE | RAGGED),
        *decides(
            f"prepare shard {TRAIN_ON}", "cells", DATASET, {"from_shards": "g"}, TWINS | FROM_SHARDS
        ),
    ]


RAGGED = {"ragged": {"image": 0}}
FROM_SHARDS = {f"{DATASET}.fields": None, f"{DATASET}.from_shards": "f"}
# Two files of the same bytes, so that naming the other brings no new task.
TWINS = {f"{DATASET}.files": {name: {"simulate": {"name": "cells"}} for name in "fg"}}


def steps(group, stages):
    def step(kind, base, values):
        return of_kind(stages, "cells", group, kind, {"step": kind} | base, values)

    field = {"field": "other"}
    upsample = {"size": 48, "crop": 20, "about": "mass", "threshold": 0.3, "seed": 1}
    own = {"step": "own.py:other", "params": {"gain": 2}, "code": ["tool.txt"], "seed": 1}
    own["version"] = "2"
    return [
        *step("crop", {"size": 8}, field | {"size": 9, "centre": [9, 9]}),
        *step("crop", {"margin": 1}, {"margin": 2}),
        *step("bin", {"factor": 2}, field | {"factor": 4}),
        *step("resize", {"size": 8}, field | {"size": 9}),
        *step("fftshift", {}, field),
        *step("threshold", {"below": 1}, field | {"below": 2, "above": 9}),
        *step("cast", {"dtype": "uint8"}, field | {"dtype": "int8"}),
        *step("classes", {"values": [0, 1]}, field | {"values": [1, 0], "ignore": [2]}),
        *step("centre", {}, {"size": 48, "about": "mass", "bin": 2}),
        *step(
            "upsample",
            {"crop": 24},
            upsample | {"recipe": "defect_free", "object_at": "corner", "noise": "none"},
        ),
        *step(
            "oversample",
            {},
            upsample | {"recipe": "noisy", "object_at": "middle", "noise": "fixed", "ratios": [2]},
        ),
        *of_kind(
            stages,
            "cells",
            group,
            "own",
            NOISE,
            own | field | {"into": "other", "ragged": {"frames": 0}},
        ),
    ]


NOISE = {"step": "own.py:noisy"}


def steps_with_labels():
    def step(stages, kind, listed, values):
        given = TWINS | {f"{DATASET}.fields": {"frames": {"file": "f"}}}
        given |= {f"{DATASET}.prepare": listed, f"{DATASET}.split": {"by": "random", "test": 0}}
        return decides(stages, "cells", f"{DATASET}.prepare[]({kind})", values, given)

    reconstruct = {"step": "reconstruct", "probe": {"file": "f"}}
    patches = {"step": "patches", "size": 8}
    array = {"file": "g", "member": "a", "array": "a"}
    of_reconstruct = {f"probe.{key}": value for key, value in array.items()}
    of_reconstruct |= {"rows": [0, 0.5], "columns": [0, 0.5], "passes": 2, "seed": 1}
    of_reconstruct |= {"modes": 2, "refine_positions": False, "max_misfit": 1, "engine": "cdtools"}
    of_an_image = {f"image.{key}": value for key, value in array.items()} | {"image": "labels"}
    synthesise = {"step": "synthesise", "count": 8, "probe": {"file": "f"}}
    of_a_probe = {f"probe.{key}": value for key, value in array.items()} | {"size": 4}
    on_the_cpu = {"device": "cpu"}
    return [
        *step(RECONSTRUCT_ON, "reconstruct", [reconstruct, patches], of_reconstruct),
        *step(
            RECONSTRUCT_ON,
            "reconstruct",
            [reconstruct | {"image": {"file": "f"}}, patches],
            of_an_image,
        ),
        *cases(ROUNDING, "scan", f"{DATASET}.prepare[](reconstruct)", on_the_cpu),
        *step(PREPARE_ON, "synthesise", [synthesise], of_a_probe),
        *step(PREPARE_ON, "synthesise", [reconstruct, synthesise], {"probe": "reconstructed"}),
        *step(PREPARE_ON, "patches", [reconstruct, patches], {"size": 4}),
        *step(
            PREPARE_ON,
            "patches",
            [patches | {"image": {"file": "f"}}],
            {f"image.{key}": value for key, value in array.items()},
        ),
        *step(
            PREPARE_ON,
            "flat_field",
            [{"step": "flat_field", "dark": {"file": "f"}, "white": {"file": "f"}}],
            {f"{image}.{key}": value for image in ("dark", "white") for key, value in array.items()}
            | {"corner": [1, 2]},
        ),
        *decides(
            PREPARE_ON,
            "scan",
            f"{DATASET}.prepare[](synthesise)",
            {"count": 9, "seed": 1, "photons": [9, 99], "defocus_px": 1, "zoom": 0.5},
        ),
    ]


SHUFFLED = {"group": "other", "pattern": "a", "val": 0.2, "seed": 1}


def samples():
    def split(kind, base, values):
        return of_kind(SHARD_ON, "cells", f"{DATASET}.split", kind, {"by": kind} | base, values)

    loading = f"{EXPERIMENT}.while_loading[]"
    geometry = {"pixel_size_m": 1e-8, "energy_kev": 8, "distance_m": 2, "detector_pixel_m": 1e-4}
    rocking = {"delta_deg": 30, "gamma_deg": 10, "rocking_step_deg": 0.01}
    rocked = {f"{DATASET}.geometry": geometry | rocking}
    rocking = {key: 2 * value for key, value in rocking.items()}
    rocking |= {"rocking_axis": "x", "detector_axes": ["x", "y"]}
    lengths = {f"{DATASET}.fields.positions.unit": "um"}
    shards = {"compression": "gzip", "samples_per_shard": 5}
    gzip = {f"{DATASET}.shards.compression": "gzip"}
    return [
        *steps(f"{DATASET}.prepare[]", PREPARE_ON),
        *steps(f"{EXPERIMENT}.prepare[]", f"prepare shard {TRAIN_ON}"),
        *steps(loading, f"shard {TRAIN_ON}"),
        *of_kind(f"shard {TRAIN_ON}", "cells", loading, "own", NOISE, {"fresh": True}),
        *steps_with_labels(),
        *split("range", {"train": [0, 4]}, {"train": [0, 5], "val": [6, 7], "test": [8, 9]}),
        *split("region", {"test": 0.2}, {"axis": "columns", "test": 0.3, "gap_px": 1, "val": 0.2}),
        *split("group", {"group": "member"}, SHUFFLED | {"test": 0.2}),
        *split("kfold", {"group": "member"}, SHUFFLED | {"folds": 3, "fold": 1}),
        *split("random", {}, {"val": 0.2, "test": 0.2, "seed": 1}),
        *decides(f"export {TRAIN_ON}", "scan", f"{DATASET}.geometry", geometry),
        *decides(RECONSTRUCT_ON, "scan", f"{DATASET}.geometry", geometry, lengths),
        *decides(f"export {TRAIN_ON}", "scan", f"{DATASET}.geometry", rocking, rocked),
        *cases(LAYOUT, MODELS, DATASET, {"samples_per_part": 3}, "prepare shard export"),
        *cases(LAYOUT, MODELS, f"{DATASET}.shards", shards, "shard export"),
        *cases(LAYOUT, MODELS, f"{DATASET}.shards", {"level": 1}, "shard export", gzip),
        *cases(FREE, MODELS, DATASET, {"workers": 2}),
    ]


def models():
    def model(kind, base, values):
        return of_kind(TRAIN_ON, "cells", f"{EXPERIMENT}.model", kind, base, values)

    def with_losses(kind, name, values):
        own_loss = {f"loss.{key}": value for key, value in OTHER_CODE.items()}
        return [
            *model(kind, {"name": name}, values),
            *model(kind, {"name": name, "loss": {"name": "own.py:noisy"}}, own_loss),
        ]

    ptychonn = {"width": 4, "design": "published", "input": "counts", "init": "torch"}
    ptychonn |= {"phase": "absolute"}
    autophasenn = {"size": 32, "width": 4, "design": "compact", "down": "stride", "error": "chi2"}
    autophasenn |= {"up": "transposed", "support": 0.2, "scale": "peak", "loss": "supervised"}
    unet = {"width": 4, "depth": 2, "image_shape": 64, "num_classes": 3, "loss": "bce"}
    unet |= {"normalise": "zero_one", "augment": False, "brightness": 0.1, "ignore_label": -1}
    return [
        *with_losses("ptychonn", "ptychonn", ptychonn),
        *with_losses("autophasenn", "autophasenn", autophasenn),
        *with_losses("unet", "unet", unet),
        *with_losses(
            "own",
            "own.py:Net",
            OTHER_CODE | {"input": "a", "target": "b", "node_indices": {"a": "b"}, "loss": "l1"},
        ),
        *model(
            "own",
            {"name": "own.py:Net", "step": {"name": "own.py:noisy"}},
            {f"step.{key}": value for key, value in OTHER_CODE.items()},
        ),
    ]


FINE_TUNING = {"init_weights.key": "a", "init_weights.rename": {"a": "b"}, "freeze": ["a"]}
FINE_TUNING |= {"init_weights.include": ["a"], "init_weights.exclude": ["a"]}


def training():
    group = f"{EXPERIMENT}.train"
    decisive = {"epochs": 3, "patience": 1, "batch_size": 3, "micro_batch_size": 2, "lr": 0.1}
    decisive |= {"precision": "bf16", "weight_decay": 0.1, "seed": 1, "schedule": "constant"}
    decisive |= {"half_cycle_epochs": 1, "shuffle_block": 2, "init_from": "tool.txt"}
    decisive |= {"sample_weights": "a", "balance_by": "a"}
    decay = {"decay_epochs": 1, "decay_factor": 0.1}
    free = {"node_copy": True, "preload": True, "checkpoint_every_s": 0}
    return [
        *decides(TRAIN_ON, "cells", group, decisive),
        *decides(TRAIN_ON, "cells", group, FINE_TUNING, {f"{group}.init_from": "tool.txt"}),
        *decides(TRAIN_ON, "cells", group, decay, {f"{group}.schedule": "step"}),
        *decides(TRAIN_ON, "cells", group, decay, {f"{group}.schedule": "plateau"}),
        *recipe(group),
        *cases(FREE, MODELS, group, free),
        *cases(ROUNDING, "own", group, {"device": "cpu"}),
    ]


def recipe(group):
    def part(key, base, values):
        given = {f"{group}.{key.removesuffix('[]')}": [base] if key.endswith("[]") else base}
        return decides(TRAIN_ON, "cells", f"{group}.{key}", values, given)

    own = {"name": "own.py:noisy"}
    plain = {"clip_grad_norm": 1, "clip_grad_value": 1, "ema_decay": 0.9, "target": 0}
    plain |= {"warmup_epochs": 1, "warmup_steps": 1, "drop_last": True}
    metrics = {f"{group}.metrics": {"a": own, "b": own}}
    monitored = metrics | {f"{group}.monitor": "a", f"{group}.mode": "min"}
    milestones = {f"{group}.schedule": "milestones", f"{group}.milestones": [1]}
    of_a_group = {"match": ["b"], "max_ndim": 1, "lr": 0.5, "weight_decay": 0, "params": {"eps": 1}}
    return [
        *decides(TRAIN_ON, "cells", group, plain),
        *decides(TRAIN_ON, "cells", group, {"min_lr": 1e-5}, {f"{group}.schedule": "cosine"}),
        *decides(TRAIN_ON, "cells", group, {"milestones": [2], "decay_factor": 0.1}, milestones),
        *decides(TRAIN_ON, "cells", group, {"monitor": "b", "mode": "max"}, monitored),
        *decides(TRAIN_ON, "cells", f"{group}.metrics.*", OTHER_CODE, metrics),
        *part("optimizer[]", own, OTHER_CODE | {"match": ["a"]}),
        *part("param_groups[]", {"match": ["a"]}, of_a_group),
        *part("schedule", own, OTHER_CODE | {"interval": "step"}),
    ]


def inference():
    def infer(study, kind, values):
        group = f"{EXPERIMENT}.infer({kind})"
        # A further dataset adds tasks. Only the scan's study has one to begin with.
        twin = {"datasets.twin": {"files": {"f": {"path": "later.npz"}}}}
        return [
            *decides("infer", study, group, values),
            *decides("decompress prepare infer", study, group, {"datasets": ["twin"]}, twin),
            *cases(ROUNDING, study, group, {"batch_size": 3}),
        ]

    refine = {"er": 3, "hio": 3, "cycles": 2, "beta": 0.5, "shrink_every": 2, "blur_px": 2}
    refine |= {"threshold": 0.3, "volumes": 1, "random_start": False, "average": 1, "starts": 2}
    refine = {f"refine.{key}": value for key, value in refine.items()}
    return [
        *infer("scan", "ptychonn", {"stitch_px": 4, "match_flux": False, "precision": "bf16"}),
        *decides("infer", "scan", f"{EXPERIMENT}.infer(ptychonn)", {"max_misfit": 7}),
        # A scan that is not refined is read in place, so its frames need not be prepared.
        *decides("infer prepare", "scan", f"{EXPERIMENT}.infer(ptychonn)", {"refine": False}),
        *infer(
            "crystals",
            "autophasenn",
            refine | {"precision": "bf16", "max_misfit": 1, "max_difference": 1},
        ),
        *infer("cells", "unet", {"overlap": 0.5}),
        *infer("own", "own", {}),
    ]


def resources(group, study, *, spreads=True):
    free = {"runtime": 9, "mem_mb": 999, "account": "a", "partition": "p", "qos": "q"}
    free |= {"constraint": "c", "sbatch": ["--exclusive"]}
    rounding = {"threads": 2, "setup": ["true"], "container": ["env", "--"]}
    rounding |= {"gpus": 2, "nodes": 2, "ranks": 2} if spreads else {}
    gpus = {f"{group}.gpus": 2}
    return [
        *cases(FREE, study, group, free),
        *cases(ROUNDING, study, group, rounding),
        *cases(ROUNDING, study * spreads, group, {"gpu_model": "a100"}, given=gpus),
    ]


def conditions(group, study, of=None):
    def condition(base, values):
        return cases(CHECKS, study, f"{group}[]", values, "success", {group: [base]}, of)

    return [
        *cases(CHECKS, study, f"{group}[]", {"sh": "true"}, "success", of=of),
        *condition({"sh": "ls {code}", "code": "tool.txt"}, {"code": ["own.py"]}),
        *condition({"exists": "a"}, {"exists": "b"}),
        *condition({"sha256": "a" * 64}, {"sha256": "b" * 64, "file": "a"}),
        *condition({"python": "1 < 2"}, {"python": "1 < 3"}),
        *condition({"metric": "a", "min": 0}, {"metric": "b", "min": 1, "max": 2}),
    ]


def success():
    of_a_dataset = ("reconstruct", "prepare", "shard", "export")
    groups = [f"{FILE}.success.download", f"{FILE}.success.decompress"]
    groups += [f"{DATASET}.success.{stage}" for stage in of_a_dataset]
    groups += [f"{EXPERIMENT}.success.train", f"{EXPERIMENT}.success.infer"]
    return [
        *(case for group in groups for case in conditions(group, "scan")),
        *conditions(f"{DATASET}.success.infer", "scan", of="later"),
        *conditions(f"{COMMANDS}.success", "commands"),
    ]


def own_stages(group, study):
    decisive = {"command": "ls {code}", "params": {"word": "b"}, "env": {"MOOD": "b"}}
    free = {
        "name": "renamed",
        "save_s": 5,
        "secrets": ["A"],
        "untracked": ["B"],
        "code": ["tool.*"],
    }
    free |= {"git.url": "copy/repository", "git.ref": "other"}
    remote = {f"{group}.git": {"url": "https://example.org/repository"}}
    git = {"git.url": ELSEWHERE, "git.ref": "other", "git.commit": "a" * 40}
    return [
        *decides("run", study, group, decisive | {"code": [*STAGE["code"], "own.py"]}),
        *decides("download run", study, group, git, remote),
        *cases(FREE, study, group, free),
        *resources(f"{group}.resources", study),
        *conditions(f"{group}.success", study),
    ]


def experiments():
    other = {"datasets.other": {"files": {"f": {"path": "later.npz"}}}}
    same = {"datasets.same": {"files": {"f": {"path": "copy/scan.npz"}}}}
    cells = {"files": {"f": {"simulate": {"name": "cells"}}}, "split": {"by": "random"}}
    cells = {"datasets.other": cells | {"fields": {"image": {"file": "f", "members": "*"}}}}
    anew = f"simulate prepare shard {TRAIN_ON}"
    return [
        *cases(FREE, f"{MODELS} commands reference", "", {"store": "other", "results": "shown"}),
        *cases(FREE, "commands", "", {"public": ["word"]}),
        *resources("resources", "commands", spreads=False),
        *resources(f"{EXPERIMENT}.resources", "own"),
        *resources(f"{COMMANDS}.resources", "commands"),
        *decides(anew, "cells", EXPERIMENT, {"dataset": "other"}, cells),
        *decides("run", "commands", COMMANDS, {"dataset": "other"}, other),
        *cases(FREE, "commands", COMMANDS, {"dataset": "same"}, given=same),
        # A point is the task that its values make it.
        *decides(TRAIN_ON, "cells", EXPERIMENT, {"matrix": {"train.seed": [0, 1]}}),
        *cases(FREE, "cells", EXPERIMENT, {"matrix": {"train.seed": [0]}}),
        *decides("run", "commands", COMMANDS, {"matrix": {"run.s.params.word": ["a", "b"]}}),
        *own_stages(f"{DATASET}.run[]", "dataset_stage"),
        *own_stages(f"{EXPERIMENT}.run[]", "own"),
        *own_stages(f"{COMMANDS}.run[]", "commands"),
    ]


def sabath():
    data, model = f"{DATASET}.sabath", f"{COMMANDS}.sabath"
    of_a_model = {"manifest": "other_model.json", "label": "other", "env": {"MOOD": "b"}}
    return [
        *decides("download run", "sabath", data, {"manifest": "other_data.json"}),
        *decides("run", "sabath", model, of_a_model),
        *decides("download run", "sabath", model, {"git": {"url": ELSEWHERE}}),
        *cases(FREE, "sabath", data, {"manifest": "copy/data.json"}),
        *cases(
            FREE,
            "sabath",
            model,
            {"manifest": "copy/model.json", "secrets": ["A"], "untracked": ["B"]},
        ),
    ]


CASES = [
    case
    for group in (files, fields, samples, models, training, inference, success, experiments, sabath)
    for case in group()
]
# A step that is stored cannot draw anew in each epoch.
ONLY_ITS_DEFAULT = {
    f"{DATASET}.prepare[](own).fresh": True,
    f"{EXPERIMENT}.prepare[](own).fresh": True,
}
