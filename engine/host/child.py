"""Calls a function in a new Python process, for work that may crash or can't be interrupted.

`multiprocessing` would do this by importing the caller's main script again, which a library can't ask of its users.
"""

import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def call_in_child(function: Callable[..., str], *arguments: Any, **options: Any) -> str:
    """Returns `function(*arguments)`, computed in a child that imports only the function's module.

    `options` go to `subprocess.run`. Raises `CalledProcessError` if the function raises or the child dies.
    """
    command, call = [sys.executable, "-P", __file__], pickle.dumps((function, arguments))
    return pickle.loads(subprocess.run(command, input=call, stdout=subprocess.PIPE, check=True, **options).stdout)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))  # the parent's copy of the engine, which needn't be installed
    function, arguments = pickle.load(sys.stdin.buffer)
    pickle.dump(function(*arguments), sys.stdout.buffer)
