import numpy as np
import pytest

READER = """
from pathlib import Path
import numpy as np

def lines():
    return list(np.load({}))
"""


@pytest.mark.parametrize(
    ("path", "is_stray"), [('"a.npy"', True), ('Path(__file__).parent / "a.npy"', False)]
)
def test_reading_a_file_that_is_in_no_key_is_warned_of(study, caplog, path, is_stray):
    np.save("a.npy", np.ones((24, 3)))
    study.write({"data.py": READER.format(path)})
    study.run("prepare", "d", {"datasets.d.python": {"name": "data.py:lines", "code": "a.npy"}})
    assert caplog.text.count("in no key") == is_stray
    assert ("data.py, line 5, reads a.npy" in caplog.text) == is_stray
