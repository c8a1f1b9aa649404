"""The engine: look, decide, do. It knows no producer by name."""
