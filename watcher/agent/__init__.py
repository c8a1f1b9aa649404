"""The watch loop, and what runs it: the daemon, `run` and systemd."""
