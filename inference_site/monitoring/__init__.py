"""Periodic tasks that watch the whole service: recovery, retention and gauges."""
