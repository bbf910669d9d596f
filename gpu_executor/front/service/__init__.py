"""The executor's gRPC front: it checks requests, turns text into tokens and back, and runs the engine process."""
