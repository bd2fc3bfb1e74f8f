"""OpenAI's Responses API. A body is translated into a chat, and the answer is rendered as items and numbered events."""
