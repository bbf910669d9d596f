"""The front process: it takes RPCs, turns text into tokens and back, and fetches adapters. It imports no torch."""
