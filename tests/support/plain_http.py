"""A plain HTTP client, for the routes that OpenAI's SDK does not have."""

import httpx2


def http_client(server, key=None):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return httpx2.Client(base_url=server.url, headers=headers, timeout=60, trust_env=False)


def json_of(reply, status=200):
    assert reply.status_code == status, reply.text
    return reply.json()
