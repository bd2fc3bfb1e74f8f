"""Plans where pictures and clips stand in a prompt, and prepares their pixels. Only `resizing.py` loads torch.

`parts.py` finds a request's media, a family's `Processor` plans each item, and `layout.py` tokenizes the text around
them. `escaping.py` keeps special tokens and media markers that a user typed as ordinary text.
"""
