"""Reads the bytes of a body into a parsed request, and takes its pictures and clips out."""
