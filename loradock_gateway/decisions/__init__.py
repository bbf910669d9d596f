"""Serves OpenAI's `/v1/decisions`, in which a chat model chooses among given answers without generating."""
