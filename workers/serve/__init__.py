"""What `serve` and `web` run: the supervisor, its private Redis and the web server."""
