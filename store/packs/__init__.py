"""Packed blobs: a recipe for each file, and compressed pieces that files share."""
