"""`verify --repair`: damage goes to quarantine, and any source with the right hash heals it."""

import os
from collections.abc import Iterator
from contextlib import suppress

from runstow.store.core import file_notes, ingest, locking, objects
from runstow.store.core.batch import Batch
from runstow.store.core.packed import recipes
from runstow.store.core.root import Root
from runstow.store.errors import RunstowError
from runstow.store.history import refs, search
from runstow.store.history.journal import Journal
from runstow.store.history.refs import Ref
from runstow.store.maintenance import verify
from runstow.store.maintenance.reachability import Marks, Reachable
from runstow.store.maintenance.verify import Problem, Verified
from runstow.store.specs import Elsewhere
from runstow.store.system import disk
from runstow.store.system.source import hash_file

_ROUNDS = 8


def repair(root: Root, elsewhere: Elsewhere | None) -> Verified:
    """Each round may uncover more: the members of a tree that was unreadable."""
    healed: dict[tuple[str, str], Problem] = {}
    result, marks = verify.verify(root)
    for _ in range(_ROUNDS):
        tried = [p for p in result.problems if (p.kind, p.what) not in healed]
        if not tried:
            break
        with locking.lock(root, "pack"):
            _heal(root, tried, elsewhere)
        _void_lines(root, marks)
        healed |= {(problem.kind, problem.what): problem for problem in tried}
        result, marks = verify.verify(root)
    left = {problem.what for problem in result.problems}
    for problem in (problem for problem in healed.values() if problem.what not in left):
        is_there = objects.kind_of(root, problem.what) or root.has("pieces", problem.what)
        problem.state = (
            "marked" if problem.kind == "log" else "healed" if is_there else "quarantined"
        )
        if problem.kind == "log":
            problem.why += "; that entry is lost, and all content that no log names is now kept"
        result.problems.append(problem)
    return result


def _quarantine(root: Root, area: str, digest: str) -> None:
    path = root.object_path(area, digest)
    if verify.check_object(root, area, digest):
        root.make_dirs(root.at("quarantine"))
        disk.rename(path, root.at(f"quarantine/{digest}.{area}.{disk.random_id()}"))


def _heal(root: Root, problems: list[Problem], elsewhere: Elsewhere | None) -> None:
    wanted = {p.what: p for p in problems if p.kind in ("blob", "tree", "pack")}
    with locking.sweeping(root):
        for problem in problems:
            if problem.state == "damaged" and problem.kind in ("blob", "tree"):
                _quarantine(root, f"{problem.kind}s", problem.what)
    for digest, path in _sources(root, set(wanted)):
        if not _is_plain(root, digest):
            with suppress(OSError, RunstowError):
                _take(root, digest, wanted[digest].kind, path)
    _heal_packs(root, problems, elsewhere)
    for digest in wanted:
        if elsewhere and not objects.kind_of(root, digest):
            with suppress(RunstowError):
                elsewhere.fetch(digest, members=False)


def _is_plain(root: Root, digest: str) -> bool:
    return any(root.has(area, digest) for area in ("blobs", "trees"))


def _sources(root: Root, wanted: set[str]) -> Iterator[tuple[str, str]]:
    """Paths that once had these bytes: what entries were read from, any file seen, and views."""
    for digest, holder in search.holders(root, wanted):
        record = holder.entry.to_json()
        for top in filter(None, [record.get("source"), *_views_of(root, record["hash"])]):
            yield digest, os.path.join(str(top), holder.path).rstrip("/")
    for digest in wanted:
        yield from ((digest, path) for path in _views_of(root, digest))
    yield from file_notes.paths_that_had(root, wanted)


def _views_of(root: Root, digest: str) -> list[str]:
    folder = root.at(f"views/{digest}")
    return [f"{folder}/{name}" for name in disk.list_names(folder)]


def _take(root: Root, digest: str, kind: str, path: str) -> None:
    if (search.identify(root, path).hash if kind == "tree" else hash_file(path)) == digest:
        with Batch(root) as batch:
            ingest.Intake(batch).add(path)
            batch.commit()


def _heal_packs(root: Root, problems: list[Problem], elsewhere: Elsewhere | None) -> None:
    """A piece is cut anew from any file that is whole again, which heals all that share it."""
    from runstow.store.packs import packer

    broken = [problem.what for problem in problems if problem.kind == "pack"]
    for digest in broken:
        if elsewhere and not _is_plain(root, digest):
            with suppress(RunstowError):
                elsewhere.fetch_plain(digest)
    for piece in (problem.what for problem in problems if problem.kind == "piece"):
        with locking.sweeping(root):
            _quarantine(root, "pieces", piece)
        holders = (
            d
            for d in broken
            if _is_plain(root, d) and piece in recipes.pieces_of(root, d, lenient=True)
        )
        with suppress(RunstowError):
            if whole := next(holders, None):
                packer.cut_again(root, whole, piece)
    with locking.sweeping(root):
        for digest in broken:
            # A pack that lacks one piece stays: that piece may yet be found, and the rest is good.
            if _is_plain(root, digest) or not recipes.pieces_of(root, digest, lenient=True):
                _quarantine(root, "packs", digest)


def _void_lines(root: Root, marks: Marks) -> None:
    """A lost line may have named anything, so whatever nothing names is pinned first."""
    if not marks.bad_lines:
        return
    note, members = (
        refs.note("kept by verify --repair, after a damaged line", None),
        Reachable(root),
    )
    with locking.keeping(root):
        for area in ("trees", "blobs", "packs"):
            orphans = [digest for digest in objects.each(root, area) if not marks.keeps(digest)]
            for digest in orphans if area == "trees" else ():
                with suppress(RunstowError):
                    for node in objects.read_tree(root, digest):
                        members.add(node.hash, node.kind)
            for digest in orphans:
                with suppress(RunstowError):
                    if digest not in members.hashes and (found := objects.node_of(root, digest)):
                        objects.require_whole(root, found)
                        Ref.pin(root, digest).move("put", found, note)
    for line, ref in marks.bad_lines.items():
        if ref:
            ref.void([line])
        else:
            Journal(root).void(line)
