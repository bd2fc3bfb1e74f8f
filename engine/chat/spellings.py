"""Rewrites the other spellings of a message's parts, which vLLM reads, as those of OpenAI's chat.

What isn't recognised is left as it is, for `check_messages` to refuse by name.
"""

from collections.abc import Mapping
from typing import Any

TEXT_KEYS = {"input_text": "text", "output_text": "text", "thinking": "thinking", "tool_reference": "name"}  # by type
# A part with no type has one of these keys. The last ones are named only so that their refusal can name them.
TELLING_KEYS = (
    *("image_url", "image_pil", "video_url", "text"),
    *("audio_url", "input_audio", "image_embeds", "audio_embeds", "video_embeds", "prompt_embeds"),
)


def respell_messages(messages: Any) -> Any:
    """Returns unchecked messages with their parts in the usual spelling. The given ones aren't changed."""
    return list(map(_message, messages)) if isinstance(messages, list | tuple) else messages


def _message(message: Any) -> Any:
    if not isinstance(message, Mapping):
        return message
    content, refusal = message.get("content"), message.get("refusal")
    if not content and message.get("role") == "assistant" and refusal and isinstance(refusal, str):
        return {**message, "content": [{"type": "refusal", "refusal": refusal}]}
    if not isinstance(content, list | tuple):
        return message
    return {**message, "content": [_part(part) for part in content if not _is_null_text(part)]}


def _is_null_text(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("text", "refusal") and part.get(part["type"], "") is None


def _part(given: Any) -> Any:
    if isinstance(given, str):
        return {"type": "text", "text": given}
    if not isinstance(given, Mapping):
        return given
    part = {key: value for key, value in given.items() if key != "uuid"}  # media are known by their bytes instead
    kind = part.get("type") or next((key for key in TELLING_KEYS if key in part), None)
    if isinstance(kind, str) and kind in TEXT_KEYS:
        text = part.pop(TEXT_KEYS[kind], None)
        return {**part, "type": "text", "text": text}
    if kind == "input_image" and part.get("image_url") is None and part.get("file_id"):
        return {"type": "file", "file": {"file_id": part["file_id"]}}
    if kind in ("input_image", "image_url", "video_url"):
        kind = "video_url" if kind == "video_url" else "image_url"
        if "detail" in part and isinstance(source := part.get(kind), str | Mapping):
            part[kind] = {"detail": part.pop("detail"), **({"url": source} if isinstance(source, str) else source)}
    return {**part, "type": kind}
