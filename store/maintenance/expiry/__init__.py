"""What the agent and `run` expire; docs/retention.md has the rules.

Each module imports only from those above it:

policy       the settings
saves        the checkpoints in a snapshot
contents     all the hashes in a snapshot
runs         which of a run's snapshots stay, and what they protect
series       which older entries of a ref go
rotation     which rotated checkpoints go, heads and all
deleted      entries for the deleted files that only an expiring snapshot has
expirer      one turn of all that, for the runs that have changed
"""
