"""Tensor files, read without their libraries and without running any pickle."""
