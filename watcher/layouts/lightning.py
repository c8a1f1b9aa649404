"""Lightning: *.ckpt files, which form a series by their global_step."""

import functools
from typing import Any

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.repository import Member
from runstow.store.tensors.formats import detect
from runstow.watcher.layouts import loose
from runstow.watcher.layouts.findings import Artifact, Unit, isolated
from runstow.watcher.layouts.view import View


def claim(view: View, free: set[str]) -> set[str]:
    return {name for name in free - view.folder.dirs if name.endswith(".ckpt")}


def look(view: View, names: set[str]) -> list[Unit]:
    paths = map(view.folder.at, sorted(names))
    return [isolated(path, functools.partial(_unit, view, path)) for path in paths]


def _unit(view: View, path: str) -> Unit:
    def read() -> dict[str, Any]:
        try:
            fields = detect.check(path).fields
        except FormatError as error:
            return {"damage": str(error)}
        except UnsupportedError:
            return {}
        return {
            key: fields[key] for key in ("global_step", "epoch") if type(fields.get(key)) is int
        }

    facts, ref = dict(view.once("lightning", [path], read)), loose.series_ref(view)
    if "damage" in facts:
        return Unit([path], [loose.damaged(view, path, facts["damage"], ref)])
    step = facts.pop("global_step", None)
    ref = view.watch.ref(path) if step is None else ref
    return Unit([path], [], [Artifact(ref, path, Member(view.files[path]), step, facts)])
