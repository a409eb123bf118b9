"""The guard of a live run, and the callbacks that set it up for trainers."""
