"""What each agent last said of itself, left in the store's cache for `status`."""

from collections.abc import Iterator
from typing import Any

from runstow.store.repository import Repository


def each(repository: Repository) -> Iterator[tuple[str, dict[str, Any]]]:
    return repository.cache("agents").items()
