"""What a service needs to check requests and flags for a model. Loads no tokenizer, media decoder or torch."""

from engine.chat.effort import EFFORTS, VERBOSITIES
from engine.chat.messages import MAX_MESSAGES, ROLE, ROLES, check_messages, final_text
from engine.chat.spellings import respell_messages
from engine.chat.template_check import check_template
from engine.grammar.formats import NAME
from engine.grammar.tools import MAX_NAME, MAX_TOOLS, read_tools
from engine.media.limits import check_bytes, most_bytes
from engine.media.signatures import media_type, picture_type
from engine.media.urls import FetchRule, read_url
from engine.multimodal.parts import (
    DETAILS,
    MODALITIES,
    MediaPart,
    as_invalid_request,
    media_parts,
    read_part,
    read_video_options,
)
from engine.types.vllm_options import VLLM_OPTIONS
from engine.types.vllm_settings import SHORTHANDS, did_you_mean, note_on, read_settings, read_size

__all__ = [
    "DETAILS",
    "EFFORTS",
    "MAX_MESSAGES",
    "MAX_NAME",
    "MAX_TOOLS",
    "MODALITIES",
    "NAME",
    "ROLE",
    "ROLES",
    "SHORTHANDS",
    "VERBOSITIES",
    "VLLM_OPTIONS",
    "FetchRule",
    "MediaPart",
    "as_invalid_request",
    "check_bytes",
    "check_messages",
    "check_template",
    "did_you_mean",
    "final_text",
    "media_parts",
    "media_type",
    "most_bytes",
    "note_on",
    "picture_type",
    "read_part",
    "read_settings",
    "read_size",
    "read_tools",
    "read_url",
    "read_video_options",
    "respell_messages",
]
