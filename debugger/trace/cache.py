"""Folders for what is derived from a trace and cannot be kept inside it, and locks on such folders."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

UNUSED_SECONDS = 30 * 24 * 3600
_POLL_SECONDS = 0.05


def cache_folder(source: Path, purpose: str) -> Path:
    """A private folder in the user's cache, the same for each opening of `source`."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "eagerdbg"
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = home / f"{purpose}-{hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:24]}"
    folder.mkdir(mode=0o700, exist_ok=True)
    folder.touch()
    for other in home.glob(f"{purpose}-*"):
        with contextlib.suppress(FileNotFoundError):
            if other.stat().st_mtime < time.time() - UNUSED_SECONDS:
                shutil.rmtree(other, ignore_errors=True)
    return folder


@contextlib.contextmanager
def locked(folder: Path, while_waiting: Callable[[], None]) -> Iterator[None]:
    """One reader at a time changes a folder."""
    descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    try:
        while not _try_lock(descriptor):
            while_waiting()
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Stamp(NamedTuple):
    """It changes whenever the file is written, replaced or copied, and no archive can set it."""

    inode: int
    size: int
    changed_ns: int


def stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_ctime_ns)
