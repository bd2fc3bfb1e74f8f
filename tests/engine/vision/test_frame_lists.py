"""Clips that are sent as lists of JPEG frames, and `media_io_kwargs`."""

import base64

import pytest

from engine import InvalidRequest
from tests.media import clip, encoded, picture
from tests.vision import user

FRAMES = ",".join(base64.b64encode(encoded(picture(64, 64, seed), "JPEG")).decode() for seed in range(4))
LISTED = {"video_url": f"data:video/jpeg;base64,{FRAMES}"}


def times(llm, part, **options):
    """Returns the time that the prompt gives each pair of frames."""
    prompt = llm._prompts.from_chat([user(part)], media_io_kwargs={"video": options})
    before = llm._prompts.to_text(prompt.token_ids).split(" seconds>")[:-1]
    return [float(text.rpartition("<")[2]) for text in before]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 2.5]),
        ({"fps": 0.5, "num_frames": 32}, [1, 5]),
        ({"fps": 10, "frames_indices": [0, 10, 50, 70], "total_num_frames": 90, "duration": 9.0}, [0.5, 6]),
        ({"num_frames": 2}, [1.5]),
    ],
)
def test_the_model_sees_the_listed_frames_at_their_times(llm_of, options, expected):
    assert times(llm_of("qwen3_vl"), LISTED, **options) == expected


def test_a_file_is_sampled_at_the_rate_and_up_to_the_number_given(llm_of):
    asked = [{"fps": 4}, {"fps": 4, "num_frames": 6}, {"fps": 4, "num_frames": 99}, {"num_frames": 2, "fps": -1}]
    assert [len(times(llm_of("qwen3_vl"), clip(30), **options)) for options in asked] == [6, 3, 6, 1]


@pytest.mark.parametrize("options", [{"fps": "fast"}, {"frames_indices": [0, 1]}, {"num_frames": 0}, {"crop": 1}])
def test_a_bad_option_is_refused_by_name(llm_of, options):
    with pytest.raises(InvalidRequest, match=next(iter(options))):
        times(llm_of("qwen3_vl"), LISTED, **options)
