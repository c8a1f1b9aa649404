"""All in a torch file that is no tensor, by path: what `show` lists and `diff` compares."""

from typing import Any

from blake3 import blake3

from runstow.store.errors import UnsupportedError
from runstow.store.formats import pickles, torchzip
from runstow.store.formats.pickles import Call
from runstow.store.formats.zips import Zip

MAX_LEAVES = 100_000
_WRAPPERS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_parameter")


def read(archive: Zip) -> dict[str, Any]:
    """Plain values as they are; any other object as `<its class and a digest of its data>`."""
    value, _, folder = torchzip.parse(archive)
    found: dict[str, Any] = {}
    stack, seen, budget = [("", value)], set(), [2 * pickles.MAX_OBJECTS]
    while stack and len(found) < MAX_LEAVES:
        name, item = stack.pop()
        if _is_tensor(item):
            continue
        allowance = [min(2000, budget[0])]
        plain = torchzip.plain(item, allowance, 0)
        budget[0] -= 2000 - max(0, allowance[0])
        if plain is not torchzip.NOT_PLAIN and (name or not isinstance(plain, dict)):
            found[name or "value"] = plain
        elif isinstance(item, dict | list | tuple) and _has_parts(item) and id(item) not in seen:
            seen.add(id(item))
            pairs = list(item.items() if isinstance(item, dict) else enumerate(item))
            labels = (
                (str(key)[:200] if isinstance(key, str | int) else "?", part) for key, part in pairs
            )
            stack += reversed(
                [(f"{name}.{label}".removeprefix(".")[:1000], part) for label, part in labels]
            )
        elif id(item) not in seen:
            kind = item.name.rpartition(".")[2] if isinstance(item, Call) else type(item).__name__
            found[name or "value"] = (
                f"<{kind[:60].strip('_')} {_digest(archive, folder, item, budget)}>"
            )
    return found


def _is_tensor(item: Any) -> bool:
    return isinstance(item, Call) and item.name.startswith(_WRAPPERS)


def _has_parts(item: Any) -> bool:
    """A long list of numbers is one value, not thousands."""
    return isinstance(item, dict) or any(isinstance(p, Call | dict | list | tuple) for p in item)


def _digest(archive: Zip, folder: str, top: Any, budget: list[int]) -> str:
    hasher, stack, seen = blake3(), [top], set()
    while stack:
        item = stack.pop()
        budget[0] -= 1 + (len(item) // 256 if isinstance(item, str | bytes) else 0)
        if budget[0] < 0:
            raise UnsupportedError("its pickle repeats its objects past the limit")
        if not isinstance(item, Call | dict | list | tuple):
            hasher.update(item if isinstance(item, bytes) else ascii(item).encode() + b",")
        elif id(item) not in seen and not _is_tensor(item):
            seen.add(id(item))
            if isinstance(item, Call) and (storage := torchzip.storage_of(item.args)):
                info = archive.members.get(
                    f"{folder}data/{storage[1]}"
                )  # of a quantized tensor, say
                stack += [info.CRC, info.file_size] if info else []
            elif isinstance(item, Call):
                stack += [item.name, item.args, item.state, item.items]
            else:
                stack += [len(item), *item, *(item.values() if isinstance(item, dict) else ())]
    return hasher.hexdigest(4)
