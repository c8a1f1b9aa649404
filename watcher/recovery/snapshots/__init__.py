"""Taking snapshots of whole runs. Each module imports only from those above it:

left_out     counting what a snapshot does not have
inventory    a run's files, and what the layouts say of them
wholeness    which of them are torn or being written
restores     whether a restore into it has yet to finish
reading      from an inventory to a listing
reports      what `status` is told
steps        a run's step, whether it has started over, and its NaN
entries      a snapshot's ref and fields
taking       one attempt at a snapshot
timer        when the agent makes one
"""
