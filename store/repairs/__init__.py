"""Changing a run's files in steps that survive a crash, for the watcher's repairs and for restores.

`actions` say what is to change. `preparation` turns them into the journal's steps, and `steps`
carries those out.
"""
