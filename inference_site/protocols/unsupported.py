"""Fields of OpenAI's and vLLM's that would change the answer and that we can't honour. They are refused by name."""

import json
from collections.abc import Mapping
from typing import Any

from engine.types import InvalidRequest

# Each with the values that ask for nothing, beside null.
UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    "structural_tag": (),
    "functions": ([],),
    "function_call": ("auto", "none"),
    "suffix": ("",),
    "chat_template": (),
    "documents": ([],),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "modalities": (["text"], []),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "logits_processors": ([],),
    "spaces_between_special_tokens": (True,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_prompt_text": (False,),
    "logprob_token_ids": ([],),
    "include_reasoning": (True,),
    "thinking_token_budget": (-1,),
    "repetition_detection": (),
    "watermarking": (False,),
    "media_io_kwargs": ({},),
    "kv_transfer_params": ({},),
    "ec_transfer_params": ({},),
    "vllm_xargs": ({},),
    "priority": (0,),
}
INSTEAD = {
    "functions": " Describe them in tools instead.",
    "function_call": " Use tool_choice instead.",
    "reasoning_effort": " A template's own settings for thinking go in chat_template_kwargs.",
}


def refuse_unless(name: str, value: Any, neutral: tuple[Any, ...]) -> None:
    if value is None or any(value == one and isinstance(value, bool) == isinstance(one, bool) for one in neutral):
        return
    advice = f", or send {json.dumps(neutral[0])}" if neutral else ""
    message = f"This {name} is not supported. Leave it out{advice}.{INSTEAD.get(name, '')}"
    raise InvalidRequest(message, name, "unsupported_parameter")
