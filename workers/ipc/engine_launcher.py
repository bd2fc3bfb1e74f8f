"""The launcher of engines, which imports torch and loads the kernels once, so that each engine only loads its model."""

import sys

import engine
from workers.ipc.engine_process import run_engine
from workers.process.forking import serve_forks

if __name__ == "__main__":
    device, fd = sys.argv[1:]
    engine.preload(device)
    serve_forks(int(fd), lambda _, fds: run_engine(fds[0]))
