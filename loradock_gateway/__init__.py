"""Serves OpenAI's HTTP API in front of the gRPC API."""
