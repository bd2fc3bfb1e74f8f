"""Pictures whose tokens see each other: each alone in Gemma 3, and all of a prompt's together in Molmo2."""

import json
import shutil
from dataclasses import replace

import pytest

from engine import LLM, UnsupportedModel
from tests.checkpoints import edit_json
from tests.engine.driving import LOOPS, cramped
from tests.engine.vision.asking import SCORED, ask, prompt_of, request
from tests.media import clip, picture
from tests.vision import WITHOUT_CLIPS, Oracle, user

FIRST, SECOND = picture(200, 150, seed=1), picture(200, 150, seed=2)
PREAMBLE = "Look closely, and tell me everything that you can see here. " * 2


def worst_error(oracle, content, result):
    return oracle.worst_error(oracle.inputs(content), result)


@pytest.mark.parametrize("family", ["gemma3", "molmo2"])
def test_a_mixed_batch_that_is_chunked_and_preempted_has_transformers_logprobs(folder_of, llm_of, oracle_of, family):
    contents = [
        [FIRST, "What?"],
        ["Only text"],
        [SECOND if family in WITHOUT_CLIPS else clip(3, fps=1), "Then?"],
        ["A", SECOND, "and", FIRST],
        [FIRST, "Why?"],
    ]
    longest = max(len(prompt_of(llm_of(family), *content).token_ids) for content in contents)
    tokens, size = (longest + 70 + 31) // 32 * 32, llm_of(family).engine.info.vocab_size
    llm = cramped(folder_of(family), tokens=tokens, device="cpu", max_num_batched_tokens=29, **LOOPS["as on a GPU"])
    params = replace(SCORED, max_tokens=70, logit_bias={size - 1: -100, size - 2: -100})  # no placeholders
    results = llm.chat([[user(*content)] for content in contents], params, use_tqdm=False)
    assert llm.engine.scheduler.preemptions > 0
    assert max(worst_error(oracle_of(family), *pair) for pair in zip(contents, results, strict=True)) < 2e-4


def test_molmo2_reuses_no_block_of_a_picture_that_saw_another_after_it(llm_of, oracle_of):
    llm = llm_of("molmo2")
    llm.engine.reset()
    for content in ([FIRST, PREAMBLE], [FIRST, PREAMBLE, FIRST], [FIRST, PREAMBLE, SECOND], [SECOND, PREAMBLE]):
        result = ask(llm, *content)
        assert result.num_cached_tokens == 0 and worst_error(oracle_of("molmo2"), content, result) < 2e-4


@pytest.mark.parametrize("between", [0, 9, 21])
def test_a_second_question_to_molmo2_reuses_every_whole_block_of_its_pictures(llm_of, oracle_of, between):
    llm, pictures = llm_of("molmo2"), [FIRST, "-" * between, SECOND]
    llm.engine.reset()
    ask(llm, *pictures, "What?")
    second = ask(llm, *pictures, "And why?")
    end = prompt_of(llm, *pictures).media[-1].bidirectional[-1][1]
    assert 0 < end - second.num_cached_tokens < 32
    assert worst_error(oracle_of("molmo2"), [*pictures, "And why?"], second) < 2e-4


@pytest.mark.parametrize("family", ["gemma3", "molmo2"])
def test_a_cached_prefix_may_end_inside_a_picture(llm_of, family):
    llm, content = llm_of(family), [SECOND, "What?"]
    llm.engine.reset()
    cold, (pool,) = ask(llm, *content), llm.engine.scheduler.cache.pools
    _, of_first_block = next(iter(pool.cached))
    for (_, digest), block in list(pool.cached.items()):
        if digest != of_first_block:
            pool._free.append(pool._evict(block))
    again, ((first, end), *_) = ask(llm, *content), prompt_of(llm, *content).media[0].bidirectional
    assert first < again.num_cached_tokens < end and again.outputs == cold.outputs


def rows_of_each_step(llm, *content):
    llm.engine.reset()
    llm.engine.add(request(llm, "one", *content))
    rows = []
    while llm.engine.has_work:
        llm.engine.step()
        rows.append(sum(chunk.rows for chunk in llm.engine.scheduler.last_chunks))
    return rows


def test_a_step_passes_its_budget_only_by_the_rest_of_one_of_gemmas_pictures(llm_of):
    rows = rows_of_each_step(llm_of("gemma3"), PREAMBLE * 3, *[FIRST, SECOND] * 5, "Which?")
    assert sum(rows) > 900 and 50 < max(rows) < 50 + 64


def test_the_text_before_molmo2s_pictures_is_chunked_and_cached(llm_of):
    llm = llm_of("molmo2")
    (item,) = prompt_of(llm, PREAMBLE * 3, FIRST).media
    assert item.offset > 250 and max(rows_of_each_step(llm, PREAMBLE * 3, FIRST)) < 50 + item.length
    assert ask(llm, PREAMBLE * 3, SECOND).num_cached_tokens == item.offset // 32 * 32


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "minicpmv4_6"])
def test_a_turn_that_adds_a_picture_reuses_the_turns_before_it(llm_of, family):
    llm, earlier = llm_of(family), [user(PREAMBLE, FIRST, "What?")]
    later = [*earlier, {"role": "assistant", "content": "That."}, user(SECOND, "And this?")]
    llm.engine.reset()
    (cold,) = llm.chat(later, SCORED, use_tqdm=False)
    llm.engine.reset()
    (first,), (warm,) = (llm.chat(chat, SCORED, use_tqdm=False) for chat in (earlier, later))
    assert warm.num_cached_tokens > len(first.prompt_token_ids) - 64 and warm.outputs == cold.outputs


def test_molmo2_in_the_form_that_was_published(folder_of, tmp_path):
    """Older names in its config, which counts blocks that aren't stored, and other fences."""
    folder = shutil.copytree(folder_of("molmo2"), tmp_path / "published")
    config = json.loads((folder / "config.json").read_text())
    config["vit_config"] = vit = config.pop("vision_config") | {"num_hidden_layers": 5}
    vit["image_default_input_size"], vit["image_patch_size"] = vit.pop("image_size"), vit.pop("patch_size")
    config["adapter_config"]["vit_layers"] = [i - 5 for i in config["adapter_config"].pop("vision_feature_layer")]
    (folder / "config.json").write_text(json.dumps(config))
    edit_json(folder / "processor_config.json", use_single_crop_col_tokens=False, use_frame_special_tokens=False)
    llm, oracle = LLM(folder, device="cpu"), Oracle(folder)
    for content in ([FIRST, "What?"], [clip(3, fps=1), "What?"]):
        assert worst_error(oracle, content, ask(llm, *content)) < 2e-4


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("molmo2", {"adapter_config": {"pooling_attention_mask": False, "vit_layers": [0]}}, "pooling_attention_mask"),
        ("minicpmv4_6", {"merger_times": 2}, "merger_times"),
    ],
)
def test_a_variant_of_a_tower_is_refused_with_the_reason(folder_of, tmp_path, family, changes, reason):
    edit_json(shutil.copytree(folder_of(family), tmp_path / "variant") / "config.json", **changes)
    with pytest.raises(UnsupportedModel, match=reason):
        LLM(tmp_path / "variant")
