"""On PYTHONPATH, this injects the faults that $FAULTS_DIR/faults.json lists into a run.

An injection point is the moment just before a change to a file. A fault fires the nth time that an
actor (Snakemake, or one job) reaches its point. The count runs over all attempts, so the same
command can be repeated with the same faults. Without that file, each point is written to
$FAULTS_DIR/trace, from which tests/crash/faults.py draws them. Each job records its process id in
$FAULTS_DIR/jobs, for the kills that a test sends from outside.
"""

import atexit
import errno
import gc
import json
import os
import pathlib
import re
import resource
import signal
import stat
import sys
import threading
import time

FOLDER = pathlib.Path(os.environ["FAULTS_DIR"])
# So that a miniature is saved in as many pieces as hours of work would be.
OFTEN = {
    "longhaul.fetch.compression": {"CHUNK_BYTES": 2**16},
    "longhaul.fetch.lists.download": {"FILES_PER_PACK": 4},
    "longhaul.fetch.unpacking.checkpoints": {"SAVE_EVERY_S": 0, "WORK_PER_RECORD": 0},
    "longhaul.models.resumable_batches": {"SAVE_EVERY_S": 0, "WORK_PER_SAVE": 0},
    "longhaul.stages.attempts": {"WRITE_EVERY_S": 0},
    "longhaul.models.ptychonn.reconstruct": {"CHECKPOINT_EVERY_S": 0},
}
NEED_ROOM = ("open", "flush", "rename", "link", "make folder")
CONTROLLER = "snakemake"

real_fsync, real_with_name = os.fsync, pathlib.PurePath.with_name
actor, faults, main_pid, flushed, full = None, None, None, set(), {}


def name_of_actor():
    _, script, *words = [*sys.orig_argv, "", "", ""]
    program = os.path.basename(script)
    if program == "job.py" and words[1] != "--serve":
        description = pathlib.Path(words[1])
        return f"{description.parent.name}/{description.stem}"
    return {CONTROLLER: CONTROLLER, "longhaul": words[0]}.get(program)


def append(name, text):
    """Returns the file's new length, which counts across threads and processes."""
    descriptor = os.open(FOLDER / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    try:
        os.write(descriptor, text.encode())
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    finally:
        os.close(descriptor)


def plain(path):
    """A file's name, less all that differs from one attempt to the next."""
    name = re.sub(r"^\.(.*)\.\w{12}\.unfinished$", r"\1", os.path.basename(path))
    return re.sub(r"[0-9a-f]{8,}|^\d+(?=\.claim)|(?<=\.)\d+$", "#", name)


def reach(moment, path, size=None):
    path = os.path.abspath(path)
    if not path.startswith(f"{FOLDER.parent}/") or path.startswith(f"{FOLDER}/"):
        return
    for module in OFTEN.keys() & sys.modules.keys():
        vars(sys.modules[module]).update(OFTEN.pop(module, {}))
    if faults is None:
        append("trace", json.dumps([actor, moment, plain(path), size]) + "\n")
    for fault in () if full else faults or ():
        if fault["moment"] == moment and fault["file"] in (None, plain(path)):
            if append(f"count-{fault['number']}", ".") == fault["nth"]:
                inject(fault | {"file": plain(path)}, path, size)
            if full:
                break
    has_room = not full.get("errno") or (".snakemake" in path and not full["everywhere"])
    if moment in NEED_ROOM and not has_room:
        number = getattr(errno, full["errno"])
        raise OSError(number, os.strerror(number), *([] if moment == "flush" else [path]))


def inject(fault, path, size):
    if fault["effect"] == "full":
        record(fault)
        full.update(fault)
        if fault["room"] is not None:
            # The kernel refuses the write, whichever library makes it.
            resource.setrlimit(resource.RLIMIT_FSIZE, (fault["room"], resource.RLIM_INFINITY))
    elif fault["moment"] == "write":
        os.truncate(path, int(size * fault["share"]))
        kill(fault)
    elif fault["delay_s"]:
        timer = threading.Timer(fault["delay_s"], kill, [fault | {"moment": "timed"}])
        timer.daemon = True
        timer.start()
    else:
        kill(fault)


def kill(fault):
    # Each command starts a session, so its group has the controller's id even once that is dead.
    controller = os.getpgid(0)
    effect = fault["effect"] if is_alive(controller) else "job"
    hold = FOLDER / f"held-{os.getpid()}"
    if effect == "controller" and fault["hold"] and controller != main_pid:
        hold.touch()
    record(fault | {"effect": effect})
    victim = {"job": main_pid, "controller": controller, "both": -controller}[effect]
    os.kill(victim, signal.SIGKILL)
    # So that the next command meets this job at work.
    while hold.exists():
        time.sleep(0.05)


def record(fault):
    append("injected", json.dumps(fault | {"actor": actor, "controller": os.getpgid(0)}) + "\n")


def is_alive(pid):
    try:
        return pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def located(path, folder_descriptor):
    above = "" if folder_descriptor in (None, -1) else path_of(folder_descriptor)
    return os.path.join(above, os.fsdecode(path))


def path_of(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}")


def watch(event, arguments):
    if event == "open":
        path, _, flags = arguments
        if flags & os.O_ACCMODE != os.O_RDONLY and not isinstance(path, int):
            reach("open", os.fsdecode(path))
    elif event in ("os.rename", "os.link"):
        reach(event.removeprefix("os."), located(arguments[1], arguments[3]))
    elif event in ("os.remove", "os.rmdir"):
        if os.path.lexists(path := located(*arguments)):
            reach("delete", path)
    elif event == "os.mkdir" and not os.path.exists(path := located(arguments[0], arguments[2])):
        reach("make folder", path)


def fsync(descriptor):
    status, path = os.fstat(descriptor), path_of(descriptor)
    if stat.S_ISDIR(status.st_mode):
        reach("flush folder", path)
    else:
        # Cutting a file that has never been flushed leaves what a kill within its writing would.
        if path.endswith(".unfinished") and status.st_nlink == 1 and path not in flushed:
            reach("write", path, status.st_size)
        reach("flush", path)
        flushed.add(path)
    real_fsync(descriptor)


def with_name(path, name):
    """No audit event tells of a file that HDF5 opens, but its name is chosen here."""
    aside = real_with_name(path, name)
    if name.endswith(".unfinished"):
        reach("begin", aside)
    return aside


def begin():
    global actor, faults, main_pid
    if actor or not (actor := name_of_actor()):
        return
    given, main_pid = FOLDER / "faults.json", os.getpid()
    faults = json.loads(given.read_text()).get(actor, []) if given.exists() else None
    if "/" in actor:
        job = {"actor": actor, "pid": main_pid, "controller": os.getpgid(0)}
        append("jobs", json.dumps(job) + "\n")
    os.fsync, pathlib.PurePath.with_name = fsync, with_name
    gc.set_threshold(100_000)  # Most of a short life goes on imports.
    sys.addaudithook(watch)
    atexit.register(reach, "exit", "exit")


begin()
# A fork server is no actor, but each job that it forks is one.
os.register_at_fork(after_in_child=begin)
