"""Pictures and clips: from a URL to bytes, and from bytes to the pixels that a viewer shows. Needs no torch."""
