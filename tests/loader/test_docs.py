import re

from tests.project import REPOSITORY


def test_the_examples_run_in_their_order(tmp_path, monkeypatch):
    page = REPOSITORY / "docs" / "loader.md"
    examples = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert examples
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples), page.name, "exec"), {})
