"""How the service starts its own processes."""

import signal

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # one that is stopped while it starts has nothing to say about it

    from inference_site.cli import main

    main()
