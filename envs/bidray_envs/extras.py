"""Requirements on the installation: the operating system, and optional dependencies."""

import sys
from importlib.util import find_spec

from bidray_envs.errors import BidrayError


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if not find_spec(module):
            raise BidrayError(f"this needs {module}, which is not installed; run: pip install 'bidray[{extra}]'")


def require_supported_system() -> None:
    """Paths, file locks and signals are handled the POSIX way."""
    if sys.platform == "win32":
        raise BidrayError("bidray supports Linux and macOS, not Windows; run it in WSL 2 or in a container")
