"""A run directory's listing."""

import gc
import weakref

import pytest
from helpers import repository
from scenes import WRECKS

from runstow.watcher.recovery.passes import Pass
from runstow.watcher.settings import Mode, Watch


@pytest.mark.parametrize("wreck", WRECKS)
def test_a_listing_is_freed_without_the_garbage_collector(run, store, wreck):
    WRECKS[wreck](run)
    recovery = Pass(repository(store).create(), Watch("run", str(run)), Mode(min_free=0))
    listings = []
    gc.disable()
    try:
        for directory in recovery.directories(str(run)):
            recovery.tend(directory)
            listings.append(weakref.ref(directory))
        del directory
        assert [listing() for listing in listings] == [None] * len(listings)
    finally:
        gc.enable()
