"""glibc allocator settings for the commands that run networks."""

import ctypes
import platform

# Parameters of mallopt, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MEGABYTE = 1 << 20


def disable_malloc_trim() -> None:
    """Make glibc reuse large freed blocks, which a network would otherwise page-fault in for every batch.

    Only a command may call this: `mallopt` affects the whole process and cannot be undone.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 1024 * MEGABYTE)
        libc.mallopt(M_TRIM_THRESHOLD, 2047 * MEGABYTE)
