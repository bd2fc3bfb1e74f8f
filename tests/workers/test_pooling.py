"""What bounds a pooling worker's memory."""

from dataclasses import replace

import pytest

from engine.types import InvalidRequest
from inference_site.protocols.table import PROTOCOLS
from tests.inference_site.conftest import INFO
from tests.pooling import make_embedder
from workers.replica.inputs.pooling_inputs import InputBuilder


def test_a_reply_has_room_for_openais_largest_request_and_says_how_to_split_a_larger_one(tmp_path):
    folder = str(make_embedder(tmp_path))
    builder = InputBuilder(replace(INFO, folder=folder, task="embed", dimensions=4096, most_dimensions=4096), None)

    def build(count, **fields):
        return builder.build(PROTOCOLS["embedding"].parse({"input": ["one"] * count, **fields}).spec)

    assert (build(2048).count, build(4096, dimensions=2048).count) == (2048, 4096)
    with pytest.raises(InvalidRequest, match="at most 2048 inputs"):
        build(2049)
