"""Scientific machine learning from a URL to a trained model and its predictions."""

from pathlib import Path

__all__ = ["SNAKEFILE", "__version__"]
__version__ = "0.1.0"

# A wheel bundles the workflow inside the package. A checkout has it at its root.
_PACKAGE = Path(__file__).resolve().parent
_BUNDLED = _PACKAGE / "_workflow"
SNAKEFILE = str((_BUNDLED if _BUNDLED.is_dir() else _PACKAGE.parent.parent) / "Snakefile")
