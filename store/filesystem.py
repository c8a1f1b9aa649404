"""`runstow://` for fsspec, which finds this module by an entry point. Nothing else imports it."""

import errno
import os
from typing import Any, BinaryIO, NoReturn

from fsspec import AbstractFileSystem  # type: ignore[import-untyped]

from runstow.store import api
from runstow.store.api import PathLike, Store
from runstow.store.browsing import Place
from runstow.store.errors import InputError, NotFoundError


class RunstowFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """A store, read-only. `store` and `remote` are as for `Store`, and `verify` as for `open`."""

    protocol = "runstow"
    cachable = False  # $RUNSTOW_STORE may have changed since the last one was made.

    def __init__(
        self,
        store: PathLike | Store | None = None,
        remote: str | None = None,
        verify: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if isinstance(store, Store) and remote:
            raise InputError("give the remote to the Store, or give the store's path")
        self._store = store if isinstance(store, Store) else Store(store, remote=remote)
        self._browser = api.browser_of(self._store)
        self._verify = verify

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets this very store, whatever its environment says."""
        return type(self), (self._store, None, self._verify)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        stripped = super()._strip_protocol(path).lstrip("/")
        # A glob of `SPEC//*` lists `SPEC//`, and matches the names that it gets back.
        return f"{stripped}//" if stripped and str(path).endswith("//") else stripped

    def _find(self, path: str) -> Place:
        try:
            return self._browser.find(path)
        except (NotFoundError, InputError) as error:
            raise FileNotFoundError(errno.ENOENT, str(error), path) from None

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        path = self._strip_protocol(path)
        return _info(path, self._find(path))

    def exists(self, path: str, **options: Any) -> bool:
        """Unlike fsspec's, it does not take damage or an unreachable remote for absence."""
        try:
            self.info(path)
        except FileNotFoundError:
            return False
        return True

    def isfile(self, path: str) -> bool:
        return self.exists(path) and self.info(path)["type"] == "file"

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        path = self._strip_protocol(path)
        place = self._find(path)
        if place.is_folder:
            prefix = f"{path}/" if path and not path.endswith("/") else path
            found = [_info(prefix + name, child) for name, child in self._browser.children(place)]
        else:
            found = [_info(path, place)]
        return found if detail else [info["name"] for info in found]

    def _open(self, path: str, mode: str = "rb", **options: Any) -> BinaryIO:
        if mode != "rb":
            self._refuse()
        place = self._find(path)
        if not place.is_folder:
            return self._store.open(f"blake3:{place.node.hash}", verify=self._verify)
        try:
            # A folder may have the name of a file's ref, as `RUN/checkpoints` does.
            return self._store.open(path, verify=self._verify)
        except (NotFoundError, InputError):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path) from None

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise PermissionError(
            errno.EROFS, "runstow:// is read-only; write a file, and store it with `runstow put`"
        )

    mkdir = makedirs = rmdir = rm = rm_file = mv = copy = cp_file = _refuse
    touch = put = put_file = pipe_file = _refuse


def _info(path: str, place: Place) -> dict[str, Any]:
    if place.is_folder:
        return {"name": path, "type": "directory", "size": 0}
    return {"name": path, "type": "file", "size": place.node.size, "hash": place.node.hash}
