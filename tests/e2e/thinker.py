"""A service whose tiny model thinks when it is asked to, and has a format of its own for calls."""

from tests.checkpoints import make_checkpoint, make_tokenizer
from tests.e2e.service import CREDENTIALS, Service
from tests.replies import TEMPLATES

TOKENIZER = make_tokenizer()
TOKENIZER.add_tokens(["<think>", "</think>", "<tool_call>"])
THINKS = "{% if add_generation_prompt %}{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}"


def favouring(token, bias=100):
    return {"logit_bias": {str(TOKENIZER.token_to_id(token)): bias}}


THINKING = {"chat_template_kwargs": {"enable_thinking": True}, "seed": 2, **favouring("</think>", 2)}


def thinker(folder, context=8192):
    model = make_checkpoint(folder / "model", vocab_size=TOKENIZER.get_vocab_size(), max_position_embeddings=context)
    TOKENIZER.save(str(model / "tokenizer.json"))
    (model / "chat_template.jinja").write_text(TEMPLATES["hermes"] + THINKS)
    return Service(folder / "data", "--model", model, "--served-model-name", "tiny", **CREDENTIALS)
