from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from longhaul.models import resumable_batches
from longhaul.models.resumable_batches import ResumableBatches
from tests.preemptions import StopAt


def test_totals_that_a_kill_left_beside_their_successors_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr(resumable_batches, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(resumable_batches, "WORK_PER_SAVE", 0)
    real = Path.unlink

    def unlink(path, **options):
        if path.name == "0-2.npz":
            raise KeyboardInterrupt
        real(path, **options)

    killed = ResumableBatches(tmp_path, "test", StopAt(), lambda: None)
    with patch.object(Path, "unlink", unlink), pytest.raises(KeyboardInterrupt):
        killed.accumulate("sum", 10, 2, {"sum": np.zeros(1)}, lambda rows: None)
    assert len(list(tmp_path.glob("sum/*.npz"))) == 2
    ResumableBatches(tmp_path, "test", preemption := StopAt(), lambda: None)
    assert preemption.began == 4
