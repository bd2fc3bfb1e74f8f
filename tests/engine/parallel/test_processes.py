"""The ranks as processes: where they listen, and that none is left behind however any of them ends."""

import gc
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from engine import LLM, LoadError, RankLost, SamplingParams
from tests.checkpoints import make_checkpoint
from tests.e2e.service import ROOT, is_running, wait_for
from tests.engine.driving import answers, generate
from tests.quantized import quantize

PARAMS = SamplingParams(seed=1, max_tokens=8, ignore_eos=True)
SCRIPT = """
import sys
from engine import LLM

print("started", flush=True)
llm = LLM(sys.argv[1], device="cpu", tensor_parallel_size=2)
llm.generate("Hello", use_tqdm=False)
print(*llm.engine.followers.pids, flush=True)
sys.stdin.read()
"""


def split(folder):
    llm = LLM(folder, device="cpu", tensor_parallel_size=2)
    return llm, psutil.Process(*llm.engine.followers.pids)


def test_ranks_use_only_loopback_outlive_ctrl_c_and_end_with_their_engine(tiny, monkeypatch):
    before = set(psutil.Process().net_connections())
    llm, follower = split(tiny)
    sockets = {*psutil.Process().net_connections(), *follower.net_connections()} - before
    assert sockets and {one.laddr.ip.removeprefix("::ffff:") for one in sockets} == {"127.0.0.1"}
    expected, group = answers(generate(llm, "Hello", PARAMS)), type(llm.engine._runner._group)
    broadcast = group.broadcast

    def interrupted(*arguments):
        follower.send_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        broadcast(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(group, "broadcast", interrupted)
        generate(llm, "Hello", PARAMS)
    assert answers(generate(llm, "Hello", PARAMS)) == expected
    del llm
    gc.collect()
    assert not is_running(follower)


@pytest.mark.long
@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "killed by signal 9"), (signal.SIGSTOP, "frozen")])
def test_a_lost_rank_is_named_by_this_call_and_the_next(tiny, number, cause):
    llm, follower = split(tiny)
    follower.send_signal(number)
    for _ in range(2):
        with pytest.raises(RankLost, match=f"Rank 1 was {cause}"):
            generate(llm, "Hello", PARAMS)
    assert not is_running(follower)


@pytest.mark.long
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_script_needs_no_guard_and_leaves_not_even_a_frozen_rank(tiny, tmp_path, is_killed):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen([sys.executable, script, tiny], env=os.environ | {"PYTHONPATH": paths}, **pipes) as run:
        assert run.stdout.readline() == "started\n"
        (follower := psutil.Process(int(run.stdout.readline()))).suspend()
        if is_killed:
            run.kill()
        assert run.communicate() == ("", "") and run.returncode == (-9 if is_killed else 0)
    wait_for(lambda: not is_running(follower))


@pytest.mark.long
def test_a_load_that_fails_says_why_and_leaves_no_rank(tmp_path):
    plain = make_checkpoint(tmp_path / "plain", "mixtral", intermediate_size=24)
    quantize(plain, tmp_path / "fp8", "fp8", chosen=re.compile(r".*\.w[123]\.weight"))
    before = psutil.Process().children()
    with pytest.raises(LoadError, match=r"tensor_parallel_size is 2, and the 24 inputs of .*down_proj"):
        split(tmp_path / "fp8")
    assert psutil.Process().children() == before
