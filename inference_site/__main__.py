"""Runs the command line as `python -m inference_site`, which is how the service starts its own processes."""

import signal

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that one that is stopped while it imports prints no traceback

    from inference_site.cli import main

    main()
