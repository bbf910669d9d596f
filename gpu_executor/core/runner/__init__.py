"""The device: runs the steps that the engine plans."""
