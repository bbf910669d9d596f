"""One decoder that the architectures configure, and its weights."""
