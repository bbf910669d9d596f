"""The GPU executor: pulls adapters into slots and generates."""
