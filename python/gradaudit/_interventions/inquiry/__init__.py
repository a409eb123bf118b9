"""What a run finds out about its own gradients. docs/gradients.md gives the method."""
