"""Vision on transformers' decoder layers: Molmo2's bidirectional tokens, and MiniCPM-V 4.6's recurrent state."""

import json
import shutil
from dataclasses import replace

import pytest

from engine import LLM, UnsupportedModel
from tests.checkpoints import edit_json
from tests.engine.driving import LOOPS, cramped
from tests.engine.vision.asking import SCORED, ask, prompt_of
from tests.media import clip, picture
from tests.vision import ON_TRANSFORMERS_BACKEND, Oracle, user

FIRST, SECOND = picture(200, 150, seed=1), picture(200, 150, seed=2)
PREAMBLE = "Look closely, and tell me everything that you can see here. " * 2


def worst_error(oracle, content, result):
    return oracle.worst_error(oracle.inputs(content), result)


@pytest.mark.parametrize("family", ON_TRANSFORMERS_BACKEND)
def test_a_mixed_batch_that_is_chunked_and_preempted_has_transformers_logprobs(folder_of, llm_of, oracle_of, family):
    contents = [
        [FIRST, "What?"],
        ["Only text"],
        [clip(3, fps=1), "Then?"],
        ["A", SECOND, "and", FIRST],
        [FIRST, "Why?"],
    ]
    longest = max(len(prompt_of(llm_of(family), *content).token_ids) for content in contents)
    tokens, size = (longest + 40 + 31) // 32 * 32, llm_of(family).engine.info.vocab_size
    llm = cramped(folder_of(family), tokens=tokens, device="cpu", max_num_batched_tokens=29, **LOOPS["as on a GPU"])
    params = replace(SCORED, max_tokens=40, logit_bias={size - 1: -100, size - 2: -100})  # no placeholders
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


def test_molmo2_starts_afresh_when_only_part_of_its_pictures_is_still_cached(llm_of, oracle_of):
    llm, content = llm_of("molmo2"), [SECOND, "What?"]
    llm.engine.reset()
    ask(llm, *content)
    pool = llm.engine.scheduler.pool
    while len(pool._idle) > 1:
        pool._free.append(pool._evict())
    again = ask(llm, *content)
    assert again.num_cached_tokens == 0 and worst_error(oracle_of("molmo2"), content, again) < 2e-4


def test_minicpm_reuses_a_pictures_features_but_no_block(llm_of):
    llm = llm_of("minicpmv4_6")
    first, encoded = ask(llm, PREAMBLE, FIRST), llm.engine.encoder.encoded_tiles
    again = ask(llm, PREAMBLE, FIRST)
    assert (again.num_cached_tokens, llm.engine.encoder.encoded_tiles, again.outputs) == (0, encoded, first.outputs)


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
