"""An OpenAI-compatible HTTP front for the gRPC API."""
