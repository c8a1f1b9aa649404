"""Refs and their logs, and the repair journal."""
