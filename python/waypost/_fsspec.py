"""Serves the engine's requests for a URL through fsspec. Its calls come on many threads."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from typing import Any

from ._errors import ExistsError, NotFoundError, StorageError, UnsupportedError, UsageError

_BLOCK_BYTES = 8 << 20
_WHOLE = 2**64 - 1
# Each file system has its own word for it.
_TIMES = ("mtime", "last_modified", "LastModified", "updated", "created")
_VERSIONS = ("generation", "etag", "ETag", "blob_id")
# These take a file for unchanging, and cannot fetch it for several threads at once.
_CACHES = re.compile(r"\b(simplecache|filecache|blockcache|cached)(://)?::")

Reply = Callable[..., bool]
"""Passes on what the request asks for, and says whether more is wanted."""


class _LastingExecutor(ThreadPoolExecutor):
    """Python's pools take no work once it exits, which is when a run that was never closed makes
    its last upload. An event loop needs one just to look up a host's name."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        with suppress(RuntimeError):
            return super().submit(function, *arguments, **options)
        done: Future[Any] = Future()
        done.set_result(function(*arguments, **options))
        return done


@cache
def _outlast_exit(loop: Any) -> None:
    loop.set_default_executor(_LastingExecutor())


class Place:
    def __init__(self, url: str) -> None:
        self.url = url
        try:
            import fsspec

            for link in url.split("::"):
                fsspec.get_filesystem_class(link.partition("://")[0])
        except ImportError as error:
            missing = error if error.name else error.__cause__ or error
            package = str(getattr(missing, "name", None) or "").partition(".")[0]
            advice = f"Run: pip install {package}" if package else str(error)
            raise UnsupportedError(f"{url} needs a package that is missing. {advice}") from error
        except ValueError as error:
            raise UsageError(f"fsspec cannot open {url}. {error}.") from error
        self._lock = threading.Lock()
        self._connection: tuple[int, Any, str] | None = None

    def _connect(self) -> tuple[Any, str]:
        """As late as this, since it may need the network. A fork needs a connection of its own."""
        import fsspec.asyn

        with self._lock:
            if not self._connection or self._connection[0] != os.getpid():
                system, root = fsspec.url_to_fs(_CACHES.sub("", self.url))
                if system.async_impl:
                    _outlast_exit(fsspec.asyn.get_loop())
                self._connection = os.getpid(), system, root.rstrip("/")
            return self._connection[1:]

    @contextmanager
    def _request(self, verb: str, name: str) -> Iterator[tuple[Any, str]]:
        url = f"{self.url}/{name}".rstrip("/")
        try:
            system, root = self._connect()
            yield system, f"{root}/{name}" if name else root
        except FileNotFoundError as error:
            raise NotFoundError(f"Could not {verb} {url}: it was not found.") from error
        except FileExistsError as error:
            raise ExistsError(f"{url} already exists.") from error
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".rstrip(".: ")
            raise StorageError(f"Could not {verb} {url}. {cause}.") from error

    def list(self, name: str, reply: Reply) -> None:
        with self._request("list", name) as (system, path):
            system.invalidate_cache()
            found = system.find(path, detail=True, on_error=_raise_unless_gone)
            start = f"{path.strip('/')}/".lstrip("/")
            for file, facts in found.items() if isinstance(found, Mapping) else ():
                if facts.get("type") == "file" and (file := file.lstrip("/")).startswith(start):
                    below = f"{name}/{file.removeprefix(start)}".lstrip("/")
                    _report(reply, below, facts)

    def read(self, name: str, offset: int, size: int, reply: Reply) -> None:
        with self._request("read", name) as (system, path):
            span = {} if size == _WHOLE else {"start": offset, "end": offset + size}
            reply(bytes(system.cat_file(path, **span)))

    def write(self, name: str, data: bytes, only_new: bool) -> None:
        with self._request("write", name) as (system, path):
            _make_folder(system, path)
            # Not every file system heeds the mode. Where one does, it also settles a race.
            if only_new and system.exists(path):
                raise FileExistsError(path)
            system.pipe_file(path, data, **({"mode": "create"} if only_new else {}))

    def upload(
        self,
        name: str,
        source: str,
        size: int,
        equal: str | None,
        only_new: bool,
        sent: Reply,
        stored: Reply,
    ) -> None:
        with self._request("upload", name) as (system, path):
            only_new = only_new or _remove_uncommitted(system, path)
            if only_new and system.exists(path):
                raise FileExistsError(path)
            _make_folder(system, path)
            if not (equal and _copies(system, path.removesuffix(name) + equal, path, size)):
                with open(source, "rb") as file, _writing(system, path, only_new) as target:
                    while size:
                        block = file.read(min(size, _BLOCK_BYTES))
                        if not block:
                            raise EOFError(f"{source} is truncated")
                        target.write(block)
                        size -= len(block)
                        if not sent(len(block)):
                            raise InterruptedError
            system.invalidate_cache()
            _report(stored, name, system.info(path))

    def remove(self, name: str) -> None:
        with self._request("delete", name) as (system, path):
            system.rm_file(path)
            folder = path.rpartition("/")[0]
            if "/" in name and _has_folders(system):
                with suppress(OSError):
                    if not system.ls(folder):
                        system.rmdir(folder)


def _raise_unless_gone(error: Exception) -> None:
    """By default fsspec lists an unreadable folder as empty, which would pass for a new run."""
    if not isinstance(error, FileNotFoundError):
        raise error


def _modified_ns(facts: Mapping[str, Any]) -> int:
    for time in map(facts.get, _TIMES):
        if isinstance(time, datetime | int | float):
            return int((time.timestamp() if isinstance(time, datetime) else time) * 1e9)
    return 0


def _report(reply: Reply, name: str, facts: Mapping[str, Any]) -> None:
    time = _modified_ns(facts)
    version = next(filter(None, map(facts.get, _VERSIONS)), time or "")
    reply(os.fsencode(name), facts["size"], time, str(version).strip('"').encode())


def _innermost(system: Any) -> Any:
    return _innermost(system.fs) if system.protocol == "dir" else system


def _has_folders(system: Any) -> bool:
    """The asynchronous ones are object stores, in which making a folder may make a bucket."""
    return not _innermost(system).async_impl


def _make_folder(system: Any, path: str) -> None:
    if _has_folders(system):
        with suppress(FileExistsError):
            system.makedirs(path.rpartition("/")[0], exist_ok=True)


def _remove_uncommitted(system: Any, path: str) -> bool:
    """Says whether it could. The data of a committed checkpoint raises."""
    system.invalidate_cache()
    if system.exists(f"{path.rpartition('/')[0]}/manifest.json"):
        raise FileExistsError(path)
    with suppress(Exception):
        system.rm_file(path)
    return not system.exists(path)


def _copies(system: Any, equal: str, path: str, size: int) -> bool:
    """The equal file may be gone or archived, or the copy unfinished. The bytes are here too."""
    with suppress(Exception):
        system.cp_file(equal, path)
        system.invalidate_cache()
        if system.size(path) == size:
            return True
    with suppress(Exception):
        _remove_uncommitted(system, path)
    return False


def _create(system: Any, path: str, only_new: bool) -> Any:
    """SFTP, for one, accepts the mode "xb" and then cannot write."""
    from fsspec.implementations.local import LocalFileSystem

    inner = _innermost(system)
    if only_new and (inner.async_impl or isinstance(inner, LocalFileSystem)):
        with suppress(NotImplementedError, ValueError):
            return system.open(path, "xb")
    return system.open(path, "wb")


@contextmanager
def _writing(system: Any, path: str, only_new: bool) -> Iterator[Any]:
    """Closing a file commits it, also after a failure, so a cut one is taken away again."""
    try:
        with _create(system, path, only_new) as file:
            yield file
    except FileExistsError:
        raise
    except Exception:
        with suppress(Exception):
            _remove_uncommitted(system, path)
        raise
