"""Answers checks of models, one at a time, each in a process of its own, so that none waits behind an engine's work."""

import subprocess
from typing import Any

import msgspec

from engine.resources import DeviceMemory, check_weights
from engine.types import EngineConfig, LoadError, LoraAdapter
from inference_site.registry.adapters import AdapterSource
from inference_site.registry.nodes import CHECK_SECONDS, Check, Findings
from workers.devices.node_report import NodeMeter, NodeReport
from workers.process.children import child_environment, describe_exit, python


def answer_check(node: str, meter: NodeMeter) -> bool:
    """Answers the next waiting check. Returns False if there was none."""
    if (check := Check.claim(node)) is None:
        return False
    try:
        if check.adapter:
            check.answer_adapter(_examine_adapter(check.config, check.adapter))
            return True
        if check.with_weights:
            _check_weights(check.config)
        findings = _examine(check.config, meter.report)
    except LoadError as error:
        check.answer(None, str(error))
    else:
        check.answer(
            findings, findings.misfit and f"It is too large for the node's {findings.room.device}. {findings.misfit}"
        )
    return True


def _check_weights(config: EngineConfig) -> None:
    """Raises `LoadError` if the model or its draft model is on this node, with weights that aren't whole."""
    check_weights(config.model)
    if draft := config.draft_config():
        try:
            check_weights(draft.model)
        except LoadError as error:
            raise LoadError(f"speculative_config's draft model {draft.model} can't be used. {error}") from error


def _examine(config: EngineConfig, report: NodeReport) -> Findings:
    """Returns how a model would run on this node, or raises `LoadError`.

    It is judged as if it had the device to itself, since what holds the memory now may be its own replicas.
    """
    ram, *gpus = (memory for memory in report.memories if memory.total_bytes)
    if refusal := report.refusal(config):
        raise LoadError(refusal)
    device = max(gpus, key=lambda one: (one.total_bytes, one.free_bytes)) if gpus and config.device != "cpu" else ram
    empty = DeviceMemory(total_bytes=device.total_bytes, free_bytes=device.total_bytes, is_gpu=device is not ram)
    return msgspec.convert({**_run_check(config, empty), "room": device}, Findings)


def _examine_adapter(config: EngineConfig, adapter: AdapterSource) -> LoraAdapter:
    """Downloads an adapter and checks it against its base, or raises `LoadError`."""
    return msgspec.convert(_run_check(config, msgspec.structs.astuple(adapter)), LoraAdapter)


def _run_check(*question: Any) -> dict[str, Any]:
    """Returns the answer of `check_process`, or raises `LoadError`."""
    try:
        reply = subprocess.run(
            python("workers.node.check_process"),
            input=msgspec.json.encode(question),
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
    return answer
