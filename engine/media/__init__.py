"""Fetches and decodes pictures and clips, with no model and no torch.

`urls.py` turns a URL into bytes. `pictures.py` and `clips.py` turn bytes into the pixels that a viewer would show, and
`frames.py` does so for frames in memory. `limits.py` bounds all of it.
"""
