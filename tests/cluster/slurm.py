"""A real SLURM cluster of two nodes, as plain processes on this machine's loopback.

`python -m tests.cluster.slurm` starts one, and stops it on Ctrl-C. All that it writes lies in one
temporary folder, and it signals no process but its own. It starts only when asked for:
docs/development.md says why.
"""

import getpass
import ipaddress
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from string import Template

from tests.processes import SUBREAPER, kill_tree

PACKAGES = "slurm-wlm slurmdbd munge mariadb-server"
PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("munged", "mariadb-install-db", "mariadbd", "slurmdbd", "slurmctld", "slurmd", "sbatch")
SITE_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
NODES = ("n1", "n2")
ACCOUNTS = ("beamline", "other")

NO_REQUEUE = """
function slurm_job_submit(job, partitions, user) job.requeue = 0 return slurm.SUCCESS end
function slurm_job_modify(job, record, partitions, user) return slurm.SUCCESS end
"""


def is_asked_for():
    return os.environ.get("LONGHAUL_TEST_SLURM") == "1"


def obstacle():
    """Why the cluster cannot start here, if it cannot."""
    if not is_asked_for():
        return "the test cluster starts only with LONGHAUL_TEST_SLURM=1 (see docs/development.md)"
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        return f"no {missing[0]}: install Debian's {PACKAGES}"
    if "SLURM_CONF" in os.environ or any(map(os.path.exists, SITE_CONFIGS)):
        return "this machine has a SLURM configuration of its own"
    with suppress(OSError):
        if ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return None
    return "SLURM would listen beyond loopback: give this host's name 127.0.0.1 in /etc/hosts"


def wait_for(condition, timeout_s=180, every_s=0.1):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s in vain"
        time.sleep(every_s)
    return value


class Cluster:
    def __init__(self, *, forbids_requeue=False):
        self._forbids_requeue = forbids_requeue
        self._daemons = {}

    def __enter__(self):
        if reason := obstacle():
            raise RuntimeError(reason)
        # Short, since a socket's path has a limit.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm"))
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        try:
            self._configure()
            self._start()
        except BaseException:
            for log in self.folder.glob("*.log"):
                print(f"--- {log.name}\n{log.read_text()[-2000:]}", file=sys.stderr)
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for daemon in reversed(self._daemons.values()):
            kill_tree(daemon)
        shutil.rmtree(self.folder)

    def run(self, *command, check=True):
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def cancel_all(self):
        """Returns whether the queue was empty."""
        jobs = self.run("squeue", "-h", "-o", "%i").split()
        if jobs:
            self.run("scancel", *jobs, check=False)
        return not jobs

    def occupy(self, partition, seconds):
        """Take both nodes. From `urgent`, that preempts what runs there."""
        whole = ("--nodes=2", "--exclusive", "--mem=100", "--output=/dev/null", "--chdir=/")
        return self.run("sbatch", "--parsable", *whole, "-p", partition, f"--wrap=sleep {seconds}")

    def kill_node(self, node):
        """As when its power fails: its daemon and its jobs get no warning."""
        kill_tree(self._daemons[node])

    def start_node(self, node):
        # Each step's manager detaches from slurmd.
        self._spawn(node, *SUBREAPER, "slurmd", "-D", "-N", node)

    def _configure(self):
        folder, user = self.folder, getpass.getuser()
        ports = _free_ports("controller_port", "accounting_port", "n1_port", "n2_port")
        self._accounting_port = ports["accounting_port"]
        template = Template(Path(__file__).with_name("slurm.conf").read_text())
        site = "JobRequeue=0\nJobSubmitPlugins=lua" if self._forbids_requeue else ""
        host = socket.gethostname().split(".")[0]
        accounting = {
            "AuthInfo": f"socket={folder}/munge.socket",
            "CommunicationParameters": "NoInAddrAny",
            "DbdHost": "localhost",
            "DbdPort": self._accounting_port,
            "PidFile": folder / "slurmdbd.pid",
            "SlurmUser": user,
            "StorageType": "accounting_storage/mysql",
            "StorageUser": user,
        }
        files = {
            "slurm.conf": template.substitute(
                ports, folder=folder, user=user, host=host, site=site
            ),
            "slurmdbd.conf": "".join(f"{key}={value}\n" for key, value in accounting.items()),
            "gres.conf": f"Name=gpu Type=dummy File={folder}/gpu[0-1]\n",
            "gpu0": "",
            "gpu1": "",
            "job_submit.lua": NO_REQUEUE,
            "munge.key": os.urandom(32).hex(),
        }
        for name, text in files.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o600)
        for name in ("state", "spool/n1", "spool/n2"):
            (folder / name).mkdir(parents=True)

    def _start(self):
        folder, user = self.folder, getpass.getuser()
        kinds = ("key", "pid", "seed")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in kinds]
        self._spawn("munge", "munged", "-Ff", f"--socket={folder}/munge.socket", *files)
        database = [
            "--no-defaults",
            f"--datadir={folder}/db",
            f"--user={user}",
            # A server that starts deletes all temporary tables that it finds.
            f"--tmpdir={folder}",
            "--innodb-log-file-size=8M",
            "--innodb-flush-method=nosync",
        ]
        self.run("mariadb-install-db", *database, f"--auth-root-socket-user={user}")
        self._spawn(
            "db", "mariadbd", *database, "--skip-networking", f"--socket={folder}/db.socket"
        )
        wait_for(lambda: all((folder / f"{n}.socket").exists() for n in ("munge", "db")), 30)
        self._spawn("slurmdbd", "slurmdbd", "-D")
        wait_for(lambda: _listens(self._accounting_port), 30)
        self.run("sacctmgr", "-i", "add", "cluster", "longhaul")
        self.run("sacctmgr", "-i", "add", "account", ",".join(ACCOUNTS))
        self.run("sacctmgr", "-i", "add", "user", user, f"account={','.join(ACCOUNTS)}")
        self._spawn("slurmctld", "slurmctld", "-D")
        for node in NODES:
            self.start_node(node)
        idle = ("sinfo", "-h", "-p", "main", "-o", "%D %T")
        wait_for(lambda: self.run(*idle, check=False) == f"{len(NODES)} idle", 30)

    def _spawn(self, name, *command):
        env = os.environ | self.env | {"PATH": PATH, "MYSQL_UNIX_PORT": f"{self.folder}/db.socket"}
        with (self.folder / f"{name}.log").open("w") as log:
            self._daemons[name] = subprocess.Popen(
                command,
                cwd=self.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


def _free_ports(*names):
    with ExitStack() as stack:
        sockets = {n: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for n in names}
        return {name: each.getsockname()[1] for name, each in sockets.items()}


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    if reason := obstacle():
        sys.exit(f"Error: {reason}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), Cluster() as cluster:
        print(f"Ctrl-C stops it. To use it: export SLURM_CONF={cluster.env['SLURM_CONF']}")
        sys.stdout.flush()
        signal.pause()
