"""Says what to do when the Hugging Face hub denies access. Its own errors give only a status in their first line."""

from http import HTTPStatus


def denied_access(error: BaseException | None) -> str | None:
    """The cause and the way out, if `error` or one of its causes is such a denial."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    if error is None:
        return None

    sent_token = "authorization" in error.response.request.headers
    if isinstance(error, GatedRepoError):
        if sent_token:
            return "it is gated, and the token in HF_TOKEN (or from `hf auth login`) has no access. Ask on its page."
        return "it is gated. Accept its terms on its page, and set HF_TOKEN to a token of that account."
    if isinstance(error, RepositoryNotFoundError):
        if sent_token:
            return (
                "it does not exist, or is private and the token in HF_TOKEN (or from `hf auth login`) cannot read it."
            )
        return "it is private, or does not exist. Check the id, or set HF_TOKEN to a token that can read it."
    status = error.response.status_code
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return (
            f"access is denied ({status}). If it is gated or private, set HF_TOKEN to a valid token that can read it."
        )
    return None
