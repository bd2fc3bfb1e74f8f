"""Start-up measures memory on each family's largest tile, so no request may have a larger one."""

import json
import math
import random
from contextlib import suppress
from types import SimpleNamespace

import pytest

from engine.checkpoints.checkpoint import Checkpoint
from engine.media.pictures import Picture
from engine.models.vision import open_vision
from engine.multimodal.processor import Slots
from engine.types.errors import BadMedia
from tests.media import picture

GLM_PIXELS = {"preprocessor_config.json": 9_633_792, "video_preprocessor_config.json": 47_040_000}  # as published
MIXES = [{}, {"video": 0}, {"image": 0}]


def processor_in(folder, limits):
    checkpoint = Checkpoint(folder)
    return open_vision(checkpoint, checkpoint.config["model_type"], limits).processor


def plans(processor, ranges, count=1500):
    """Of made-up headers, with any options. `ranges` gives the largest value of each."""
    chooser = random.Random(0)

    def up_to(most):
        return round(most ** chooser.random())

    for _ in range(count):
        options = {name: up_to(most) for name, most in ranges.items() if chooser.random() < 0.5}
        short, frames, fps = up_to(8000), up_to(5000), up_to(60)
        size = (short, min(round(short * 200 ** chooser.random() ** 2), 65_535))[:: chooser.choice([1, -1])]
        header = SimpleNamespace(size=size, frame_count=frames, fps=fps, duration=frames / fps, sampled=False)
        header.seconds = lambda index, fps=fps: index / fps
        with suppress(BadMedia):
            if chooser.choice(list(processor.limits)) == "image":
                yield processor.plan_image(header, options, 0)
            else:
                yield processor.plan_video(header, options, 0)


@pytest.fixture(scope="module")
def full_glm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    (folder / "config.json").write_text(json.dumps({"model_type": "glm4v", "vision_config": {}}))
    for name, most in GLM_PIXELS.items():
        (folder / name).write_text(json.dumps({"size": {"shortest_edge": 12544, "longest_edge": most}}))
    return folder


@pytest.mark.parametrize("limits", MIXES, ids=str)
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_vl_moe", "full_glm"])
def test_where_a_tile_is_a_whole_picture(folder_of, full_glm, family, limits):
    processor = processor_in(full_glm if family == "full_glm" else folder_of(family), limits)
    made = plans(processor, {"min_pixels": 2**28, "max_pixels": 2**28, "num_frames": 16}, count=600)
    runs = [run for plan in made for run in plan.pieces if isinstance(run, Slots)]
    for context in (50, 65536):
        frames, (width, height), _ = processor.largest_tile(context)
        declared = width * height // processor.unit**2
        largest = max(run.grid.rows * run.grid.columns for run in runs if run.length < context)
        assert frames == 2 and 0.5 * declared < largest <= declared


def test_glms_default_options_are_never_refused_and_reach_its_known_worst_cases(full_glm):
    pictures, clips = processor_in(full_glm, {"video": 0}), processor_in(full_glm, {"image": 0})
    assert len(found := list(plans(pictures, {}))) == 1500
    assert 6000 < max(plan.slots for plan in found) < 7300
    huge = SimpleNamespace(size=(5000, 5000), frame_count=2, sampled=True, seconds=float)
    assert clips.plan_video(huge, {}, 0).slots == 29_929


@pytest.mark.parametrize("family", ["minicpm-v-2.5", "minicpm-v-4.5"])
def test_where_slices_keep_their_shape(folder_of, family):
    processor = processor_in(folder_of(family), {"video": 0})
    slicings = [plan.cut.args[0][0] for plan in plans(processor, {"max_slice_nums": 36})]
    largest = max(width * height for one in slicings for width, height in (one.overview, one.slice))
    frames, (width, height), (strip, *times) = processor.largest_tile(4096)
    assert 0.9 * width * height < largest <= width * height
    assert (frames, len(times), strip * 14 * 14) == ((1, 1, width * height) if "2.5" in family else (6, 6, 0))


@pytest.mark.parametrize("family", ["smolvlm", "molmo-7b-d", "gemma3"])
def test_where_every_tile_has_one_size(folder_of, family):
    processor, source = processor_in(folder_of(family), {"video": 0}), Picture(picture(9, 7))
    frames, size, facts = processor.largest_tile(4096)
    tiles = [t for plan in plans(processor, {"size.longest_edge": 600, "max_crops": 4}, 8) for t in plan.cut(source)]
    shapes = {(len(tile.frames), (tile.frames[0].width, tile.frames[0].height), len(tile.facts)) for tile in tiles}
    assert shapes == {(frames, size, len(facts))}


def test_where_slices_keep_their_shape_in_whole_tokens(folder_of):
    processor = processor_in(folder_of("minicpmv4_6"), {})
    slicings = [plan.cut.args[0].slicing for plan in plans(processor, {"max_slice_nums": 36})]
    largest = max(width * height for one in slicings for width, height in (one.overview, one.slice))
    frames, (width, height), _ = processor.largest_tile(4096)
    assert frames == 1 and 0.9 * width * height < largest <= width * height


def test_where_a_whole_picture_has_a_longest_edge(folder_of):
    processor = processor_in(folder_of("mistral3"), {})
    square = processor.plan_image(SimpleNamespace(size=(5000, 5000)), {}, 0)
    made = [square, *plans(processor, {"size.longest_edge": 790})]
    for context in (50, 65536):
        frames, (width, height), _ = processor.largest_tile(context)
        largest = max(math.prod(plan.cut.args[0]) for plan in made if plan.slots < context)
        assert frames == 1 and 0.8 * width * height < largest <= width * height


def test_gemma_declares_its_longest_run_of_bidirectional_tokens(folder_of):
    processor = processor_in(folder_of("gemma3"), {})
    options = {"do_pan_and_scan": 1, "pan_and_scan_max_num_crops": 36, "pan_and_scan_min_crop_size": 300}
    made = list(plans(processor, options, 200))
    runs = {run.length for plan in made for run in plan.pieces if isinstance(run, Slots)}
    assert runs == {processor.most_unsplit(4096)} and max(plan.slots for plan in made) > 10 * max(runs)


def test_where_a_tile_is_the_canvas_of_all_the_crops(folder_of):
    processor = processor_in(folder_of("molmo2"), {"video": 0})
    strip = processor.plan_image(SimpleNamespace(size=(9000, 90)), {"max_crops": 36}, 0)
    canvases = [plan.cut.args[0] for plan in (strip, *plans(processor, {"max_crops": 36}, 300))]
    frames, (width, height), _ = processor.largest_tile(4096)
    assert frames == 1 and max(across * down for across, down in canvases) == width * height
