# What happens before the first job, and once the last is over.

import subprocess
from contextlib import suppress


def add_handlers():
    """Snakemake keeps only the main Snakefile's last `onstart`, `onsuccess` and `onerror`.

    Those are the user's to write. So ours join them while planning, when all have been read.
    """
    served = vars(workflow).setdefault("longhaul_handlers", set())
    if MODULE not in served:
        served.add(MODULE)
        on_start, on_success, on_error = workflow._onstart, workflow._onsuccess, workflow._onerror
        workflow._onstart = lambda log: (starting(), on_start(log))
        workflow._onsuccess = lambda log: (succeeded(), on_success(log))
        workflow._onerror = lambda log: (failed(), on_error(log))


def starting():
    if not plan.jobs.is_dry_run:
        with one_message():
            plan.withdraw()


def succeeded():
    with one_message():
        plan.finish()


def failed():
    # Snakemake starts no job that waits for a failed one, as the report's does.
    with suppress(LonghaulError, OSError):
        plan.withdraw()
        if ticket := plan.report_on_the_rest():
            print("Writing the report for the experiments that are finished.", file=sys.stderr)
            log = Path(ticket).with_suffix(".log")
            subprocess.run([*job_words(sys.executable), ticket, "--log", log])
    for fault in plan.jobs.faults():
        print(f"\nError: {fault}\n", file=sys.stderr)
