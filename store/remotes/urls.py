"""The spellings of a remote. Nothing here touches the remote itself, whose disk may hang."""

import os
import re

from runstow.store.errors import InputError
from runstow.store.system import variables

_FILE_SCHEME = "file://"


def is_path(url: str) -> bool:
    """Whether `url` names another store, rather than object storage."""
    return url.startswith(_FILE_SCHEME) or not re.match("[A-Za-z][A-Za-z0-9+]*://", url)


def local_path(url: str) -> str:
    """The path that a file:// URL stands for. A plain path is returned as it is."""
    if not url.startswith(_FILE_SCHEME):
        return url
    from urllib.parse import unquote, urlsplit

    if urlsplit(url).netloc not in ("", "localhost"):
        raise InputError(
            f"{url} names a host; a local path takes three slashes, as in file:///mnt/x"
        )
    _host, _, path = url.removeprefix(_FILE_SCHEME).partition("/")
    return unquote(f"/{path}", errors="surrogateescape")


def normalized(url: str) -> str:
    """One spelling for each place: an absolute path, or a URL without a slash at its end."""
    if is_path(url):
        return os.path.abspath(variables.expand_path(local_path(url)))
    return url.rstrip("/")


def is_same(one: str | None, other: str | None) -> bool:
    """Whether two URLs spell one place. Symlinks are not followed, and None equals nothing."""
    if one is None or other is None:
        return False
    try:
        return normalized(one) == normalized(other)
    except InputError:
        return one == other


def require_no_secret(url: str) -> None:
    """Refuse a URL with a password or a query: it would end up in files and messages."""
    if "://" not in url or url.startswith(_FILE_SCHEME):
        return
    if re.search(r"\?|://[^/]*:.*@", url):
        raise InputError(
            "a remote's URL takes no credentials;"
            " put them in environment variables such as AWS_ACCESS_KEY_ID"
        )
