"""The service's processes: the supervisor, the web server, nodes, workers and their engines."""
