"""Answers checks of models, one at a time, each in a process of its own that meets no engine's queue."""

import subprocess
from dataclasses import replace

import msgspec

from engine import EngineConfig, LoadError
from engine.sizing import GIB
from inference_site.registry.nodes import CHECK_SECONDS, Check, Findings
from workers.census import memories
from workers.children import child_environment, describe_exit, python


def answer_check(node: str) -> bool:
    """True if there may be more."""
    if (check := Check.claim(node)) is None:
        return False
    try:
        findings = _examine(check.config)
    except LoadError as error:
        check.answer(None, str(error))
    else:
        check.answer(findings, _misfit(findings))
    return True


def _examine(config: EngineConfig) -> Findings:
    ram, *cards = memories()
    if config.device == "cuda" and not cards:
        raise LoadError("This node has no usable GPU. Set the device to auto or cpu.")
    room = max(cards, key=lambda card: (card.total_bytes, card.free_bytes)) if cards and config.device != "cpu" else ram
    question = msgspec.json.encode(replace(config, device="cpu" if room is ram else "cuda"))
    try:
        reply = subprocess.run(
            python("workers.check_process"),
            input=question,
            env=child_environment(),
            stdout=subprocess.PIPE,
            timeout=CHECK_SECONDS,
            check=True,
        )
    except subprocess.TimeoutExpired:
        raise LoadError(f"The check took more than {CHECK_SECONDS} seconds. Can the node reach the hub?") from None
    except subprocess.CalledProcessError as error:
        raise LoadError(f"The check {describe_exit(error.returncode)}. The node's log says why.") from None
    if isinstance(answer := msgspec.json.decode(reply.stdout), str):
        raise LoadError(answer)
    return msgspec.convert({**answer, "room": room}, Findings)


def _misfit(findings: Findings) -> str:
    room = findings.room
    if findings.total_bytes <= room.total_bytes:
        return ""
    advice = "Shorten its context" if findings.total_bytes - findings.cache_bytes < room.total_bytes else "Try int8"
    return (
        f"It is too large: it needs {findings.total_bytes / GIB:.1f} GiB, and the node's {room.device} has "
        f"{room.total_bytes / GIB:.1f} GiB. {advice}, or choose a smaller model."
    )
