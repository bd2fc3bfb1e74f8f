"""What the host sends to the device in a step, and that the device still has all that the step reads."""

import random

import pytest
import torch

from engine.bench import host
from engine.kernels import transfer
from engine.kernels.interface import BLOCK_SIZE, Span
from engine.runner.buffers import StepBuffer, StepShape
from engine.scheduling.sequence import Chunk
from tests.engine.scheduling.test_scheduler import sequence

CONTEXT, TABLES = 5 * BLOCK_SIZE, 2


def new_buffer():
    largest = StepShape(3 * CONTEXT, 3, 3 * CONTEXT)
    return StepBuffer(torch.device("cpu"), largest=largest, sequences=3, context=CONTEXT, span_rows=16, tables=TABLES)


@pytest.mark.parametrize("seed", range(3))
def test_the_tables_on_every_rank_follow_sequences_that_grow_restart_and_lose_their_slots(seed):
    chooser, leader, follower = random.Random(seed), new_buffer(), new_buffer()
    sequences = [sequence(range(CONTEXT)) for _ in range(5)]
    for _ in range(60):
        chunks = []
        for one in chooser.sample(sequences, chooser.randint(1, 3)):
            if one.computed in (0, CONTEXT) or chooser.random() < 0.1:
                one.tables, one.computed = [[] for _ in range(TABLES)], chooser.choice([0, 2 * BLOCK_SIZE])
            start, one.computed = one.computed, min(one.computed + chooser.choice([1, 1, 31, 40]), CONTEXT)
            for table in one.tables:
                table += chooser.choices(range(999), k=-(-one.computed // BLOCK_SIZE) - len(table))
            chunks.append(Chunk(one, start, one.computed, False))
        leader.fill(chunks, shape := leader.shape_of(chunks), torch.empty(0), {})
        follower.first(len(leader.filled)).copy_(leader.filled)
        follower.update_tables(shape, len(leader.filled))
        rows = [(chunk.sequence, index) for chunk in chunks for index in range(chunk.start, chunk.end)]
        for table in range(TABLES):
            step, spanned = follower.view(shape).for_table(table), []
            assert step.token_ids.tolist() == step.positions.tolist() == [index for _, index in rows]
            slots = [one.tables[table][i // BLOCK_SIZE] * BLOCK_SIZE + i % BLOCK_SIZE for one, i in rows]
            assert step.slots.tolist() == slots
            for span in map(Span._make, step.spans.tolist()):
                one = rows[span.first_row][0]
                assert step.block_tables[span.table_start :][: len(one.tables[table])].tolist() == one.tables[table]
                spanned += [(one, span.first_position + i) for i in range(span.rows)]
            assert spanned == rows
        assert torch.equal(leader.block_tables.on_device, follower.block_tables.on_device)


def test_decode_steps_with_penalties_upload_no_more_for_long_sequences_than_for_short_ones(monkeypatch):
    def uploaded(length):
        engine, sizes = host._idle_engine(length + 4 * BLOCK_SIZE, 4), []
        host._start_decoding(engine, length, 4, None)
        with monkeypatch.context() as patch:
            wrap = transfer.torch.from_numpy
            patch.setattr(transfer.torch, "from_numpy", lambda values: sizes.append(values.size) or wrap(values))
            for _ in range(BLOCK_SIZE):
                engine.step()
        return sum(sizes)

    assert uploaded(64) == uploaded(4096) > 0


@pytest.mark.parametrize("extra", [None, "stop", "thinking"])
def test_the_benchmark_reports_a_step_and_its_parts(extra):
    (result,) = host.measure([40], sequences=3, rounds=1, extra=extra)
    assert {"us", "scheduling_us", "packing_us", "sampling_us", "deltas_us"} <= result.keys()
