"""The HTTP API: OpenAI's wire format, in and out."""
