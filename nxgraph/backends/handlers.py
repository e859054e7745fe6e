"""Loading users' shared libraries, and registering their XLA FFI handlers."""

import ctypes
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from nxgraph.backends import pjrt
from nxgraph.backends.protocol import Buffer, Executable
from nxgraph.errors import Error
from nxgraph.graph.custom_call import Kernel, Library

# XLA keeps a handler for the life of the process, so its library is never unloaded.
_loaded: dict[str, ctypes.CDLL] = {}


def _load(library: Library) -> ctypes.CDLL:
    """Load a private copy. dlopen would answer a path that it has seen with the old code."""
    if library.digest in _loaded:
        return _loaded[library.digest]
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, f"{library.digest}.so")
        copy.write_bytes(library.content)
        try:
            # Threads that load at once must agree on one copy, as XLA refuses a second handler for a name.
            return _loaded.setdefault(library.digest, ctypes.CDLL(str(copy)))
        except OSError as error:
            reason = str(error).removeprefix(f"{copy}: ")
            raise Error(f"cannot load the kernel library {library.path}: {reason}") from None


@functools.cache
def register(kernel: Kernel, platform: str) -> None:
    """Register a kernel that comes from a library. XLA must already know any other."""
    if kernel.library is None:
        return
    try:
        handler = _load(kernel.library)[kernel.symbol]
    except AttributeError:
        raise Error(
            f"the kernel library {kernel.library.path} has no symbol {kernel.symbol!r}: define it with "
            "XLA_FFI_DEFINE_HANDLER_SYMBOL"
        ) from None
    pjrt.register_handler(kernel.target, handler, platform)


def naming_failures(executable: Executable, kernels: Sequence[Kernel]) -> Executable:
    """Make a program's failures name its users' kernels, which XLA's messages do not."""
    names = ", ".join(f"{kernel.symbol} in {kernel.library.path}" for kernel in kernels if kernel.library)

    def run(arguments: Sequence[Buffer]) -> list[Buffer]:
        try:
            return executable(arguments)
        except RuntimeError as error:
            raise Error(f"a program that calls {names} failed: {error}") from error

    return run if names else executable
