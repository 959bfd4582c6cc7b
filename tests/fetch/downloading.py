"""One file to download, and a job that does."""

import hashlib
import random
import traceback

import pytest

from longhaul.errors import LonghaulError
from longhaul.fetch.download import Expected, download
from longhaul.fetch.partial import PARTIAL_NAME
from tests.server import Fault

LABEL = "datasets.star.files.scan"
DATA = random.Random(0).randbytes(200_000)
SHA256 = hashlib.sha256(DATA).hexdigest()
PINNED, UNPINNED = Expected(sha256=SHA256), Expected()
CUT = Fault(cut_after=50_000)


class Job:
    """One file's download, which a test may run many times."""

    def __init__(self, folder):
        self.target, self.work = folder / "out" / "scan", folder / "work"
        self.partial = self.work / PARTIAL_NAME

    def run(self, urls, expected=UNPINNED, **options):
        urls = [urls] if isinstance(urls, str) else urls
        return download(urls, self.target, self.work, expected, label=LABEL, **options)

    def fetch(self, *arguments, **options):
        result = self.run(*arguments, **options)
        data = self.target.read_bytes()
        assert (result.size, result.sha256) == (len(data), hashlib.sha256(data).hexdigest())
        return data

    def fail(self, *arguments, **options):
        with pytest.raises(LonghaulError) as caught:
            self.run(*arguments, **options)
        assert str(caught.value).startswith(f"{LABEL}: ")
        assert not self.target.exists()
        return "".join(traceback.format_exception(caught.value))

    def interrupt(self, server, expected=UNPINNED, cut=CUT):
        """Leave the first 50,000 bytes of DATA in the work folder."""
        self.fail(server.serve("scan", DATA, Fault(status=404), first=[cut]), expected)
        server.requests.clear()

    def leftovers(self):
        return b"".join(path.read_bytes() for path in self.work.iterdir())
