"""Bringing runs back into directories. Each module imports only from those above it:

results       what a restore reports
layers        which entries make up a name
composing     from those entries to one listing
destination   where that listing goes, and whether a job is writing there
planning      how the destination differs from it
staging       verified copies, in a hidden folder of the destination
replacing     moving them into place as a repair, which `undo` takes back
placing       those three, in order
restorer      from a name, or one entry, to a result
lineage       which node's snapshot a job carries on from
"""
