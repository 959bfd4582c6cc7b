"""Each case runs in an interpreter of its own: with torch loaded, as it is here, nothing forks."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers fork only on Linux")

START = """
import os, signal, sys, time
from concurrent.futures import ThreadPoolExecutor
from longhaul.errors import LonghaulError
from longhaul.stages.forks import forked

def results(work, should_stop=bool):
    with forked(work, 2, should_stop) as do, ThreadPoolExecutor(2) as threads:
        return list(threads.map(do, range(2)))
"""


def output(script, folder):
    command = [sys.executable, "-c", START + textwrap.dedent(script)]
    # This returns only when every copy has closed the pipes.
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert not run.stderr
    return run.stdout.strip()


def test_copies_read_an_inherited_file_each_from_its_own_place(tmp_path):
    (tmp_path / "digits").write_text("0123456789")
    script = """
        import multiprocessing
        digits, both = open("digits", "rb", buffering=0), multiprocessing.Barrier(2)
        digits.seek(3)
        def work(number, _):
            digits.seek(2 * number, os.SEEK_CUR)
            both.wait()
            return digits.read(2), os.getpid() != parent
        parent = os.getpid()
        print(results(work), digits.tell())
    """
    assert output(script, tmp_path) == "[(b'34', True), (b'56', True)] 3"


def test_a_stop_and_a_fault_cross_between_the_processes(tmp_path):
    script = """
        def work(number, should_stop):
            while not should_stop():
                time.sleep(0.01)
            raise LonghaulError(f"told to stop in part {number}")
        try:
            results(work, lambda: True)
        except LonghaulError as error:
            print(error)
    """
    assert output(script, tmp_path) == "told to stop in part 0"


def test_a_killed_copy_is_a_message(tmp_path):
    script = """
        signal.signal(signal.SIGTERM, lambda *_: None)
        try:
            results(lambda n, _: os.kill(os.getpid(), signal.SIGKILL) if n else time.sleep(600))
        except LonghaulError as error:
            print(error)
    """
    assert output(script, tmp_path).startswith("A worker died, perhaps for lack of memory")


def test_a_killed_job_leaves_no_copy_at_work(tmp_path):
    script = """
        parent = os.getpid()
        def work(number, _):
            if number:
                os.kill(parent, signal.SIGKILL)
            time.sleep(60)
            print("still here", flush=True)
        results(work)
    """
    assert output(script, tmp_path) == ""


def test_nothing_forks_beside_a_pool_of_threads(tmp_path):
    script = """
        pool = ThreadPoolExecutor(1)
        pool.submit(int).result()
        print(results(lambda *_: pool.submit(os.getpid).result()) == 2 * [os.getpid()])
    """
    assert output(script, tmp_path) == "True"
