"""Says what a starting engine is doing. It is a log, which a script can show and the service passes on to operators."""

import logging

logger = logging.getLogger(__name__)


def announce(stage: str) -> None:
    """Logs a stage that begins now, worded as in "loading weights"."""
    logger.info(stage)
