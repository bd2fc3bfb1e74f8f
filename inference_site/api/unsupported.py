"""Fields of OpenAI's and vLLM's that would change the answer and that we can't honour. They are refused by name."""

import json
from collections.abc import Mapping
from typing import Any

from engine import InvalidRequest

# Each with the values that ask for nothing, beside null.
UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"}, {}),
    "structured_outputs": ({},),
    "structural_tag": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": ([],),
    "guided_grammar": (),
    "tool_choice": ("auto", "none"),
    "function_call": ("auto", "none"),
    "echo": (False,),
    "prompt_logprobs": (),
    "suffix": ("",),
    "continue_final_message": (False,),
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
    "length_penalty": (1, 1.0),
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "logits_processors": ([],),
    "spaces_between_special_tokens": (True,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "priority": (0,),
}


def refuse_unless(name: str, value: Any, neutral: tuple[Any, ...]) -> None:
    if value is None or any(type(value) is type(option) and value == option for option in neutral):
        return
    advice = f", or send {json.dumps(neutral[0])}" if neutral else ""
    raise InvalidRequest(f"This {name} is not supported. Leave it out{advice}.", name, "unsupported_parameter")
