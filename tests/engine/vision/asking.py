"""Ways to ask a vision model, and to see what it was shown."""

from engine import SamplingParams
from engine.types.messages import EngineRequest
from tests.vision import IN_TRANSFORMERS, REMOTE, WITHOUT_CLIPS, user

FAMILIES = [*IN_TRANSFORMERS, *REMOTE]
ADAPTERS = [*IN_TRANSFORMERS, "molmo-7b-d", "minicpm-v-4.5"]  # one family of each
FILMING = [family for family in ADAPTERS if family not in WITHOUT_CLIPS]
SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True)


def ask(llm, *content, params=SCORED, **options):
    return llm.chat([user(*content)], params, use_tqdm=False, mm_processor_kwargs=options)[0]


def prompt_of(llm, *content, **options):
    return llm._prompts.from_chat([user(*content)], mm_processor_kwargs=options)


def raw_prompt(llm, text, **media):
    return llm._build({"prompt": text, "multi_modal_data": media}).complete()


def request(llm, name, *content, params=SCORED, **fields):
    return EngineRequest(name, prompt_of(llm, *content), params, **fields)


def processor_of(llm):
    return llm._prompts._processor


def tokenizer_of(llm):
    return llm._prompts._escaper._tokenizer


def placeholders_in(llm, token_ids):
    slots = {tokenizer_of(llm).token_to_id(token) for token in processor_of(llm).slot_tokens}
    return [place for place, token in enumerate(token_ids) if token in slots]


def slots_of(prompt):
    return sorted(slot for item in prompt.media for slot in item.slots if slot >= 0)


def tiles_of(prompt):
    return [tile for item in prompt.media for tile in item.tiles]
