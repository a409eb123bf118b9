"""Tries a backward against its forward. docs/gradients.md gives the method."""
