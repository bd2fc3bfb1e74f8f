"""`python -m inference_site`, which is how the service starts its own processes."""

from inference_site.cli import main

if __name__ == "__main__":
    main()
