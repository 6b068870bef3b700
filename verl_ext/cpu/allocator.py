"""Making glibc reuse the memory of large tensors on the CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed memory for the next tensor, and give it back to the system at the end.

    glibc maps every block over 32 MiB afresh, so on a long row each operation would fault in new pages. It cannot be
    told to resume its own thresholds, so the process goes on keeping freed memory until this next ends.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        release_memory()


def release_memory() -> None:
    """Give the system back what glibc has kept of freed tensors."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
