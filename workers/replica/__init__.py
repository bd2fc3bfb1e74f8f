"""A replica's worker, which claims requests, feeds them to its engine and commits the answers."""
