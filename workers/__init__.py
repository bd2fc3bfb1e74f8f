"""The processes: the supervisor, the web server, nodes, workers and the host of each engine."""
