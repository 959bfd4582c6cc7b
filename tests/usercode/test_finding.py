import random
import shutil
import sys

import pytest

from longhaul.errors import LonghaulError
from longhaul.usercode import running
from longhaul.usercode.keying import TaskCode
from longhaul.usercode.settings import Named


def keyed(name, **rest):
    return TaskCode("here").keyed(Named(name=name, **rest))


def value_of(study, name, **rest):
    """What it returns from its copy alone, with the project out of reach."""
    code = TaskCode("here")
    own = code.keyed(Named(name=name, **rest))
    with running.running_from(code.copies[0].freeze(study.store)):
        return running.build(own)


def test_every_kind_of_local_import_is_followed_and_nothing_is_run(study):
    study.write(
        {
            "nets/a.py": """
                import os, numpy, sibling, pkg.sub.leaf
                from . import relative
                from starred import *
                def f():
                    import importlib, lazy
                    return importlib.import_module("by_text").X + lazy.X + relative.X + listed.X
                """,
            "nets/sibling.py": "import shared",
            "nets/relative.py": "X = 1",
            "shared.py": "open('ran', 'w')\nimport sibling",
            "pkg/__init__.py": "",
            "pkg/sub/leaf.py": "from ..up import Y",
            "pkg/up.py": "Y = 0",
            "starred/__init__.py": "__all__ = ['listed']",
            "starred/listed.py": "X = 1000",
            "lazy.py": "X = 10",
            "by_text.py": "X = 100",
            "pkg/unused.py": "",
            "numpy/notes.txt": "a mere folder does not hide what is installed",
        }
    )
    files = {p.relative_to(study.folder).as_posix() for p in study.folder.rglob("*.py")}
    assert keyed("nets/a.py:f").code.keys() == files - {"pkg/unused.py", "data.py", "model.py"}
    assert not (study.folder / "ran").exists()
    assert value_of(study, "nets/a.py:f") == 1111


@pytest.mark.parametrize("seed", range(5))
def test_the_files_in_the_key_are_just_those_that_python_imports(study, seed):
    draw = random.Random(seed)
    names = [f"{draw.choice(['', 'p.', 'p.q.', 'plain.'])}m{n}" for n in range(9)]
    files = {"p/__init__.py": "", "p/q/__init__.py": ""}
    for place, name in enumerate(names):
        lines = []
        for other in draw.sample(names[place + 1 :], min(2, 8 - place)):
            package, _, last = other.rpartition(".")
            forms = [f"import {other}", f"from {other} import f"]
            forms += [f"from {package} import {last}"] * bool(package)
            if package and name.startswith(f"{package}."):
                forms.append(f"from {'.' * (name.count('.') - package.count('.'))} import {last}")
            lines.append(draw.choice(forms))
        lines.append("import sys\ndef f(): return list(sys.modules.values())")
        files[f"{name.replace('.', '/')}.py"] = "\n".join(lines)
    study.write(files)
    paths = (str(vars(module).get("__file__")) for module in value_of(study, f"{names[0]}:f"))
    imported = {path.partition("/files/")[2] for path in paths if str(study.store) in path}
    assert keyed(f"{names[0]}:f").code.keys() == imported


def test_a_key_holds_no_absolute_path(study, tmp_path, monkeypatch):
    study.write({"../lib/f.py": "import g\ndef f(): return g.X", "../lib/g.py": "X = 3"})
    before = keyed("./model.py:Net"), keyed("../lib/f.py:f")
    for name in ("study", "lib"):
        shutil.copytree(tmp_path / name, tmp_path / "moved" / name)
    monkeypatch.chdir(tmp_path / "moved" / "study")
    after = [keyed(f"{tmp_path}/moved/{name}") for name in ("study/model.py:Net", "lib/f.py:f")]
    assert list(before) == after
    assert value_of(study, "../lib/f.py:f") == 3


def test_an_editable_package_counts_by_its_files_and_an_installed_one_by_name(study, monkeypatch):
    read = "from pathlib import Path\ndef f(): return Path(__file__).with_name('t.txt').read_text()"
    study.write(
        {
            "src/ours/__init__.py": "",
            "src/ours/a.py": f"import theirs\n{read}",
            "src/ours/t.txt": "first",
            "../target/theirs/__init__.py": "",
            "../target/theirs-1.dist-info/RECORD": "theirs/__init__.py,,",
        }
    )
    for folder in ("src", "../target"):
        monkeypatch.syspath_prepend((study.folder / folder).resolve())
    assert keyed("scipy.ndimage:gaussian_filter").code == {}
    code = TaskCode("here")
    own = code.keyed(Named(name="ours.a:f", code=["src/ours/*.txt"]))
    assert list(own.code) == ["ours/__init__.py", "ours/a.py", "ours/t.txt"]
    copy = code.copies[0].freeze(study.store)
    study.write({"src/ours/t.txt": "second"})
    with running.running_from(copy):
        assert running.build(own) == "first"
    assert "ours" not in sys.modules


@pytest.mark.parametrize("file", ["code/f.py", "my nets/v1.2/f-2.py", "f.v2.py", "yaml/f.py"])
def test_a_file_may_have_any_name(study, file):
    folder = file.rpartition("/")[0] or "."
    study.write({file: "import beside\ndef f(): return beside.X", f"{folder}/beside.py": "X = 7"})
    assert value_of(study, f"{file}:f") == 7


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("gone.py:f", "", "gone.py does not exist"),
        ("f.py:net", "class Net: pass", r"f.py has no net. Did you mean Net\?"),
        ("f.py:f", "import bad\ndef f(): pass", "bad.py, line 2: SyntaxError"),
        ("signal.py:f", "", "would hide Python's module signal"),
        ("f.py:f", "import absent\nf = 1", "f.py, line 1, .*No module named 'absent'.*`code`"),
        ("f.py:f", "f = 1", "f.py:f is of type int"),
        ("f.py:f", "import sys\nsys.exit(2)\nf = 1", "line 2, .*SystemExit.*__main__"),
        ("f.py:f", "def f(size): pass", r"is called with \(\), and takes \(size\)"),
        ("f.py:f", "def f(): open(__file__ + '.txt')", "'f.py.txt'.*List that file under `code`"),
        ("f.py:f", "import sys\nsys.path.append('lib')\nimport stray\nf = 1", "PYTHONPATH"),
    ],
)
def test_a_fault_gets_one_message(study, name, text, message):
    study.write({"f.py": text, "bad.py": "#\nx = (", "signal.py": "", "lib/stray.py": ""})
    with pytest.raises(LonghaulError, match=message):
        value_of(study, name)


def test_two_modules_of_one_name_in_one_job_are_refused(study):
    files = {"f.py": "import common\ndef f(): pass", "common.py": ""}
    study.write({f"{folder}/{name}": text for name, text in files.items() for folder in "ab"})
    with pytest.raises(LonghaulError, match="would both be common"):
        TaskCode("here").keyed((Named(name="a/f.py:f"), Named(name="b/f.py:f")))


def test_a_file_saved_on_windows_is_read_as_python_reads_it(study):
    study.write({"g.py": "X = 5"})
    (study.folder / "f.py").write_bytes("\ufeffimport g\r\ndef f(): return g.X  # µm\r\n".encode())
    assert value_of(study, "f.py:f") == 5
