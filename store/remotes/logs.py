"""Comparing two copies of one store's log of one ref."""

from runstow.store.core import checksums
from runstow.store.core.checksums import Record
from runstow.store.errors import ConflictError, DamageError
from runstow.store.history import records, refs


def last_record(path: str | None) -> Record | None:
    """The newest sound record of the log at `path`, if there is such a log."""
    if not path:
        return None
    for item in refs.read_log(path):
        if not isinstance(item, records.BadLine):
            return item
    return None


def time_of(line: bytes) -> str:
    """The time of the record in a sound line."""
    record = checksums.decode(line.removesuffix(b"\n")) or {}
    return str(record["time"])


def line_of(record: Record) -> bytes:
    """The line that a record was read from."""
    return checksums.encode({key: value for key, value in record.items() if key != "sum"})


def records_after(path: str, last: Record | None) -> list[Record]:
    """The records that follow `last`, oldest first. It raises if the log never had `last`."""
    newer: list[Record] = []
    voided_sums = set()
    has_found_last = False
    for item in refs.read_log(path):
        if isinstance(item, records.BadLine):
            if item.sum not in voided_sums:
                raise DamageError(
                    f"a log has a damaged line at byte {item.offset:,};"
                    " run `runstow verify --repair` on the store that holds it"
                )
            # The voided line may be the very record that the other side has last.
            has_found_last = True
        elif last and item["time"] <= last["time"]:
            if item.get("id") == last.get("id"):
                has_found_last = True
            break
        else:
            if item["op"] == "void":
                voided_sums.add(item["line"])
            newer.append(item)
    if last and not has_found_last:
        raise ConflictError(
            f"two stores with the id {last.get('store')} wrote different histories"
            f" of {last['ref']}: one is a copy of the other."
            " Pull into a new store, rather than copying one"
        )
    newer.reverse()
    return newer
