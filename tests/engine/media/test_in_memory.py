"""Pictures and clips that an offline caller holds in memory."""

import numpy as np
import pytest
import torch
from PIL import Image

from engine.media.frames import Frames
from engine.media.pictures import Picture
from engine.types.errors import BadMedia
from tests.media import picture

IMAGES = [picture(64, 48, seed) for seed in range(3)]
ARRAY = np.array(IMAGES[0])
FORMS = {
    "uint8": lambda array: array,
    "int64": lambda array: array.astype(int),
    "colours first": lambda array: np.moveaxis(array, -1, -3),
    "a tensor of floats": lambda array: torch.from_numpy(array).movedim(-1, -3).float(),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_array_is_the_picture_or_clip_that_it_was_made_from(form):
    read = Picture(FORMS[form](ARRAY))
    assert (read.size, read.digest, read.decode().tobytes()) == ((64, 48), Picture(IMAGES[0]).digest, ARRAY.tobytes())
    frames = Frames(FORMS[form](np.stack(IMAGES)))
    assert (frames.size, frames.frame_count, frames.digest) == ((64, 48), 3, Frames(IMAGES).digest)
    assert [image.tobytes() for image in frames.frames([0, 2, 2])] == [IMAGES[i].tobytes() for i in (0, 2, 2)]


def test_grey_and_transparent_pixels_are_shown_on_white():
    assert Picture(np.full((3, 5), 9, np.uint8)).decode().getcolors() == [(15, (9, 9, 9))]
    assert Picture(np.zeros((2, 5, 4), np.uint8)).decode().getcolors() == [(10, (255, 255, 255))]
    clear, larger = Frames([Image.new("RGBA", (4, 3)), Image.new("L", (8, 6), 9)]).frames([0, 1])
    assert (clear.getcolors(), larger.getcolors()) == ([(12, (255, 255, 255))], [(12, (9, 9, 9))])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *((junk, "must be a PIL image") for junk in (None, 7, {}, [[1]], np.zeros(5), np.zeros((5, 5, 7), np.uint8))),
        *((levels, "whole numbers") for levels in (ARRAY / 255, ARRAY - 300.0, ARRAY * np.nan, ARRAY > 9)),
        (np.zeros((0, 5, 3), np.uint8), "has no pixels"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000, 3)), "the limit is"),
    ],
)
def test_what_isnt_a_picture_is_refused(given, message):
    with pytest.raises(BadMedia, match=message):
        Picture(given)


@pytest.mark.parametrize(
    ("metadata", "times", "duration", "sampled"),
    [
        (None, [0, 0.5, 1], 1.5, True),
        ({"fps": np.float32(10), "duration": None}, [0, 0.1, 0.2], 0.3, False),
        ({"fps": 10, "do_sample_frames": False}, [0, 0.1, 0.2], 0.3, True),
        ({"fps": 10, "duration": 9, "total_num_frames": 90}, [0, 3, 6], 9, True),
        ({"fps": 10, "total_num_frames": 90, "frames_indices": torch.tensor([0, 45, 89])}, [0, 4.5, 8.9], 9, True),
        ({"fps": 10, "frames_indices": [0, 1, 2], "do_sample_frames": True}, [0, 0.1, 0.2], 0.3, False),
    ],
)
def test_metadata_gives_frames_their_real_times(metadata, times, duration, sampled):
    read = Frames(IMAGES, metadata)
    assert [*map(read.seconds, range(3)), read.duration] == pytest.approx([*times, duration])
    assert read.sampled == sampled


def test_a_clips_digest_covers_its_frames_and_their_times():
    timed = [Frames(IMAGES, {"fps": 2, "frames_indices": indices}) for indices in ([0, 1, 1], [0, 0, 1])]
    assert len({read.digest for read in (Frames(IMAGES), Frames(IMAGES, fps=3), Frames(IMAGES[::-1]), *timed)}) == 5


@pytest.mark.parametrize(
    ("frames", "metadata", "message"),
    [
        ([], None, "has no frames"),
        *((junk, None, "must be a list") for junk in (None, "clip.mp4", ARRAY, [IMAGES[0], 3])),
        (np.stack(IMAGES) / 255, None, "whole numbers"),
        (IMAGES, 30, "metadata such as"),
        *((IMAGES, {"fps": fps}, "fps above 0") for fps in (0, -1, np.nan, np.inf, "2", True)),
        (IMAGES, {"duration": "long"}, "duration above 0"),
        (IMAGES, {"duration": 1e9}, "longer than the limit"),
        (IMAGES, {"frames_indices": [0, 1, 2]}, "an fps beside"),
        *((IMAGES, {"fps": 1, "frames_indices": bad}, "each frame") for bad in ([0, 1], [2, 1, 0], [-1, 0, 1], 3)),
    ],
)
def test_what_isnt_frames_is_refused(frames, metadata, message):
    with pytest.raises(BadMedia, match=message):
        Frames(frames, metadata)
