"""Checks that an extra is installed, and that only one onnxruntime package is."""

from importlib import metadata
from importlib.util import find_spec

from cgan_base.errors import InstallError


def require_extra(extra: str, *modules: str) -> None:
    """Raise unless every module can be imported, naming the extra that provides it."""
    for module in modules:
        if find_spec(module) is None:
            # pip resolves the name to the installed cgan. Without one, it would look for an unrelated package on PyPI.
            project = "cgan" if _is_installed("cgan") else "."
            raise InstallError(f"{module} is not installed. Run: pip install '{project}[{extra}]'")


def _is_installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))


def require_runtime() -> None:
    """Raise unless exactly one of the two onnxruntime wheels is installed."""
    require_extra("cpu", "onnxruntime")
    if _is_installed("onnxruntime-gpu") and _is_installed("onnxruntime"):
        raise InstallError(
            "onnxruntime and onnxruntime-gpu are both installed and break each other. Run: "
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime (or onnxruntime-gpu)"
        )
