"""Serves the routes that run an adapter's task head: OpenAI's embeddings, and vLLM's pooling routes."""
