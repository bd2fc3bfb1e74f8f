"""The pictures and clips of requests, each stored once in Django's file storage."""
