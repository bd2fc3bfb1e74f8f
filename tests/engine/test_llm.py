import subprocess
import sys

import pytest
import torch
from tokenizers import Tokenizer

from engine import LLM, InvalidRequest, SamplingParams
from tests.checkpoints import SMOLLM2
from tests.engine.driving import answers, generate

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)

VLLM_SCRIPT = f"""
import sys
from engine import LLM, SamplingParams

llm = LLM(model={SMOLLM2!r}, trust_remote_code=True, tensor_parallel_size=1, gpu_memory_utilization=0.7,
          enforce_eager=True)
print(llm.generate(prompts=["Hello, my name is"],
      sampling_params=SamplingParams(stop_token_ids=None, temperature=0, max_tokens=128))[0].outputs[0].text)
assert not {{"django", "celery", "redis", "msgspec", "transformers"}} & sys.modules.keys()
"""


@pytest.mark.usefixtures("smollm2_folder")
def test_a_vllm_script_runs_with_only_its_import_changed():
    run = subprocess.run([sys.executable, "-c", VLLM_SCRIPT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith(" Emily, and I'm a ")
    assert "Processed prompts: 100%" in run.stderr


def test_validating_requests_building_prompts_and_sizing_a_model_need_no_torch(tiny):
    script = (
        "import pathlib, sys, engine.preflight, engine.prompts, engine.resources, engine.validation; "
        "engine.preflight.preflight(engine.EngineConfig(model=sys.argv[1], quantization='int8')); "
        "engine.resources.check_weights(sys.argv[1]); "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tiny]).returncode == 0


def test_every_form_of_prompt_gives_the_same_answer(llm, tiny):
    text = "Hello, my name is"
    ids = Tokenizer.from_file(str(tiny / "tokenizer.json")).encode(text).ids
    expected = generate(llm, [text], GREEDY)
    assert (expected[0].prompt, expected[0].prompt_token_ids) == (text, ids)
    for form in (text, ids, [ids], {"prompt": text}, [{"prompt_token_ids": ids}]):
        assert answers(generate(llm, form, GREEDY)) == answers(expected)


def test_chat_takes_one_conversation_or_several(llm):
    chats = [[{"role": "user", "content": word}] for word in ("one", "two")]
    together = llm.chat(chats, GREEDY, use_tqdm=False)
    assert together[1].prompt == "<|im_start|>user\ntwo<|im_end|>\n<|im_start|>assistant\n"
    assert answers(together) == [answers(llm.chat(chat, GREEDY, use_tqdm=False))[0] for chat in chats]


def test_an_answer_ends_with_the_context_and_a_prompt_that_fills_it_is_refused_with_both_numbers(llm):
    for limit in (None, 10**6):
        output = generate(llm, [[5] * 509], SamplingParams(max_tokens=limit, ignore_eos=True))[0].outputs[0]
        assert (len(output.token_ids), output.finish_reason) == (3, "length")
    with pytest.raises(InvalidRequest, match=r"600 tokens.* 512 tokens"):
        generate(llm, [[5] * 600], GREEDY)


@pytest.mark.parametrize("bad", ["", [], [319], [-1], [1.5], [True], None, "\ud800", {"multi_modal_data": {"a": 1}}])
def test_a_bad_prompt_is_refused_and_leaves_nothing_behind(llm, bad):
    with pytest.raises(InvalidRequest):
        generate(llm, ["fine", bad], GREEDY)
    assert not llm.engine.has_work


@pytest.mark.parametrize(
    ("prompt", "params", "param"),
    [
        ({"prompt_embeds": torch.zeros(3, 64)}, GREEDY, "prompt_embeds"),
        ("fine", {"max_tokens": 3}, "sampling_params"),
        ("fine", [None], "sampling_params"),
    ],
)
def test_embeddings_and_settings_of_another_type_are_refused_by_name(llm, prompt, params, param):
    with pytest.raises(InvalidRequest) as refusal:
        generate(llm, prompt, params)
    assert refusal.value.param == param


def test_an_interrupted_call_leaves_no_block_that_was_never_computed(llm, monkeypatch):
    def interrupt(chunks):
        raise KeyboardInterrupt

    prompt = list(range(100, 200))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.engine._model.runner, "run", interrupt)
        generate(llm, prompt, GREEDY)
    assert not llm.engine.has_work
    assert generate(llm, prompt, GREEDY)[0].num_cached_tokens == 0


def test_what_vllm_scripts_pass_and_call_means_the_same_here(tiny, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ messages[0].content }}!", encoding="utf-8-sig")
    llm = LLM(tiny, chat_template=str(template), enable_prefix_caching=None, max_model_len=None, swap_space=4)
    chat = [{"role": "user", "content": "x" * 40}]
    first, second = (llm.chat(chat, GREEDY, chat_template=None)[0] for _ in range(2))
    assert (first.prompt, second.num_cached_tokens) == ("x" * 40 + "!", 32)
    assert llm.chat(chat, GREEDY, chat_template="{{ 1 + 1 }}")[0].prompt == "2"
    assert llm.get_tokenizer().encode(first.prompt) == first.prompt_token_ids
