"""Tells clients apart on the routes that OpenAI's and Anthropic's APIs share."""

from rest_framework.request import Request


def is_anthropics(request: Request) -> bool:
    """Returns whether the client speaks Anthropic's API, in which every request names a version."""
    return "HTTP_ANTHROPIC_VERSION" in request.META
