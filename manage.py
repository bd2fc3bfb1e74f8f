#!/usr/bin/env python
"""The command line, from a checkout. Once the package is installed, the same program is `inference-site`."""

from inference_site.cli import main

if __name__ == "__main__":
    main()
