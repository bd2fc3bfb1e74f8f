"""One decoder, driven by the checkpoint's config, and the loading of its weights."""
