"""One description of a base model, free of torch, and the families that make it from a config.json."""
