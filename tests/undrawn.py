"""For tests of what is computed, in which drawing a figure would be a fifth of the time."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure


def _leave_empty(target):
    if not hasattr(target, "write"):
        Path(target).touch()


@pytest.fixture(autouse=True)
def undrawn(request, monkeypatch):
    """Figures are put together, but their files stay empty, unless a test asks for `drawn`."""
    if "drawn" not in request.fixturenames:
        monkeypatch.setattr(Figure, "savefig", lambda _, to, **options: _leave_empty(to))


@pytest.fixture
def drawn():
    pass
