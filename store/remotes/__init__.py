"""Copying between stores and buckets. Each log has one writer, so nothing needs a lock."""
