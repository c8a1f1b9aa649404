"""Copying between stores and buckets. Each log has one writer, so nothing needs a lock.

Each module imports only from its own line and those above it:

    urls, keys, results        names, and what a transfer reports
    setting, push_state        which remote a store records, and how far that is behind
    known_stores, places       which store was at a path, and whether it is still there
    choosing                   changing the recorded remote
    endpoint, logs             what a transfer needs from each side
    store_endpoint, bucket     the two kinds of side
    connecting                 from a URL to an endpoint
    content, log_copier        copying objects, and then the records that name them
    transfer, fetching         push and pull; fetching on demand
    backlog                    the pushes of the agent and `run`
"""
