"""All that knows PyTorch's insides: its private names, our patches, and its events."""
