"""Keeping a store sound and small: retention, gc, verify, scrub and heal."""
