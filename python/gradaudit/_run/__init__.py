"""One run of a loop, in progress."""
