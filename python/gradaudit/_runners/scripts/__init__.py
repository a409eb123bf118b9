"""Runs unchanged training scripts, each run in a process of its own."""
