"""The `runstow` command: parse, call, print."""
