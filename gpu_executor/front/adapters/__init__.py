"""An adapter's way from the store to the engine's door."""
