"""Saves what a step may change, and puts it back in place."""
