"""The cache keeps machine code on disk. Any trouble with the cache only costs a compilation.

An entry is a checksum and the code. It is written under another name and then renamed, so a reader
sees all of it or nothing. Code from the cache is run, so a folder open to others is not used.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

MAX_BYTES = 128 << 20
_FOLDER = "llvm-1"  # the number is the version of the format
_BLOCK = 4096  # the least that a file takes
_TRIM_ONE_IN = 64
_DIGEST = hashlib.sha256().digest_size


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def read(name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        path = _folder() / name
        data = path.read_bytes()
        if data[:_DIGEST] == _checksum(name, data[_DIGEST:]):
            with contextlib.suppress(OSError):
                os.utime(path)  # the least recently used go first
            return data[_DIGEST:]
    return None


def write(name: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = _folder()
        handle, draft = tempfile.mkstemp(dir=folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(name, code) + code)
            os.replace(draft, folder / name)
        finally:
            Path(draft).unlink(missing_ok=True)
        if int(name, 16) % _TRIM_ONE_IN == 0:  # needs no state that processes would have to share
            _trim(folder)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _folder() -> Path:
    root = os.environ.get("THUNDER_MAGIC_CACHE_DIR")
    if not root:
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "thunder-magic")
    root = os.path.expanduser(root)
    if root.startswith("~"):
        raise FileNotFoundError("there is no home folder")
    folder = Path(root, _FOLDER)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if hasattr(os, "getuid"):
        found = folder.lstat()
        if found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"others can write to {folder}")
    return folder


def _trim(folder: Path) -> None:
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):  # another process may be trimming too
            found = entry.stat()
            entries.append((found.st_mtime_ns, max(found.st_size, _BLOCK), entry.path))
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total <= MAX_BYTES:
            break
        Path(path).unlink(missing_ok=True)
        total -= size
