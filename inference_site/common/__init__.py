"""What every app uses: errors, logs, threads, the data folder, and the connection to Redis."""
