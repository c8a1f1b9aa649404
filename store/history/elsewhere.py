"""What finding and healing content may ask of a remote."""

from typing import Protocol


class Elsewhere(Protocol):
    """A place to ask for what this store lacks."""

    def hashes(self, prefix: str) -> set[str]:
        """The hashes that it has, and that start with `prefix`."""

    def fetch_ref(self, name: str) -> None:
        """Copy a ref's logs into this store."""

    def fetch_refs(self, prefix: str, others: list[str]) -> None:
        """Copy the logs of all refs at or below `prefix`, and of `others`."""

    def fetch(self, digest: str, *, members: bool) -> None:
        """Copy an object into this store; with `members`, also all that is inside a tree."""

    def fetch_plain(self, digest: str) -> None:
        """Copy a file into this store in its plain form, even if a packed one is here."""

    def fetch_piece(self, digest: str) -> None:
        """Copy a piece into this store, with the bases that it needs."""
