"""The shapes that steps are captured at, and padded to.

A mixed step is one in which some sequence has several rows: a prompt's chunk, or draft tokens. Its captured shape has
room for any step of so many rows, so one capture for each size is enough.
"""

from collections.abc import Collection
from typing import NamedTuple

from engine.runner.buffers import StepShape
from engine.runner.limits import StepLimits, logit_rows


class CaptureSizes(NamedTuple):
    """The numbers of rows at which each kind of step is captured."""

    decode: Collection[int] = ()
    mixed: Collection[int] = ()


class PaddedShapes:
    """The captured shapes of one runner. Each list is in order of rows."""

    def __init__(self, sizes: CaptureSizes, limits: StepLimits, span_rows: int, *, has_states: bool) -> None:
        def mixed(rows: int) -> StepShape:
            # Fewer spans and states than rows also tell the kernels that it isn't a decode step.
            sequences = min(rows - 1, limits.max_sequences)
            spans = rows if span_rows == 1 else min(rows - 1, sequences + rows // span_rows)
            return StepShape(rows, min(rows, logit_rows(limits.max_sequences)), spans, sequences * has_states)

        decode = sorted({rows for rows in sizes.decode if rows <= limits.max_sequences})
        self.decode = [StepShape(rows, rows, rows, rows * has_states) for rows in decode]
        self.mixed = [mixed(rows) for rows in sorted({*sizes.mixed}) if 1 < rows <= limits.token_budget]

    def find(self, shape: StepShape, sequences: int) -> StepShape | None:
        """Returns the shape that a step of so many sequences is padded to, or None if it is larger than all."""
        shapes = self.decode if shape.rows == sequences else self.mixed
        return next((one for one in shapes if one.rows >= shape.rows), None)
