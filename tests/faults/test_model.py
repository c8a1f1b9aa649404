"""The store against a plain model."""

import os
import tempfile

import numpy as np
import pytest
from helpers import IS_LONG, contents, put, read, write
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from scenes import npy

from runstow.store import ExpiredError, NotFoundError, Store
from runstow.store.system import disk

names = st.sampled_from(["a", "a/b", "ü @{"])
_RAMP = np.arange(20_000, dtype="f4")
_FILES = [b"", b"x", b"text " * 9000, *(npy(_RAMP + (_RAMP > 19_000) * n) for n in range(3))]
files = st.integers(0, len(_FILES) - 1).map(lambda index: _FILES[index])


class Machine(RuleBasedStateMachine):
    """The model: for each ref, a list of [content, is expired]. None is an rm; a dict is a tree."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp(dir="/dev/shm")
        self.store, self.model = Store(f"{self.folder}/store"), {}
        self.store.init()

    def teardown(self):
        disk.remove(self.folder)

    def _move(self, name, content):
        history = self.model.setdefault(name, [])
        if not history or history[0][0] != content:
            history.insert(0, [content, False])

    def _fetch(self, spec):
        path = self.store.resolve(spec, verify=True)
        return contents(path) if path.is_dir() else read(self.store, spec)

    @rule(name=names, data=files)
    def put_file(self, name, data):
        put(self.store, data, name)
        self._move(name, data)

    @rule(name=names, tree=st.dictionaries(st.sampled_from("pq"), files))
    def put_tree(self, name, tree):
        disk.remove(top := f"{self.folder}/tree")
        os.mkdir(top)
        for member, data in tree.items():
            write(f"{top}/{member}", data)
        self.store.put(top, name)
        self._move(name, tree)

    @precondition(lambda self: self.model)
    @rule(name=names, data=st.data())
    def tag(self, name, data):
        source = data.draw(st.sampled_from(sorted(self.model)))
        index = data.draw(st.integers(0, len(self.model[source]) - 1))
        content, is_expired = self.model[source][index]
        if content is None or is_expired:
            with pytest.raises(ExpiredError if is_expired else NotFoundError):
                self.store.tag(name, f"{source}@{{{index}}}")
        else:
            self.store.tag(name, f"{source}@{{{index}}}")
            self._move(name, content)

    @rule(name=names)
    def rm(self, name):
        if self.model.get(name, [[None]])[0][0] is None:
            with pytest.raises(NotFoundError):
                self.store.rm(name)
        else:
            self.store.rm(name)
            self._move(name, None)

    @rule(keep=st.sampled_from([None, 1, 2]))
    def gc(self, keep):
        self.store.gc(keep_last=keep, grace=0)
        for history in self.model.values():
            live = [entry for entry in history if entry[0] is not None and not entry[1]]
            for entry in live if history[0][0] is None else live[keep or len(live) :]:
                entry[1] = True
        result = self.store.verify()
        assert result.is_sound and not result.leftovers

    @rule(everything=st.booleans())
    def pack(self, everything):
        assert not self.store.pack(everything=everything).problems

    @rule()
    def lose_the_caches(self):
        for name in ("cache", "views"):
            disk.remove(str(self.store.path / name))
        self.store = Store(self.store.path)

    @invariant()
    def agrees(self):
        assert [e.ref for e in self.store.ls()] == sorted(
            n for n, h in self.model.items() if h[0][0] is not None
        )
        for name, history in self.model.items():
            found = [
                [self._fetch(e.hash) if e.hash and not e.expired else None, e.expired]
                for e in self.store.log(name)
            ]
            assert found == [
                [None if is_expired else content, is_expired] for content, is_expired in history
            ]


TestModel = Machine.TestCase
TestModel.settings = settings(
    max_examples=400 if IS_LONG else 30,
    stateful_step_count=25,
    deadline=None,
    derandomize=True,
    database=None,
)
