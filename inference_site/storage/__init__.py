"""The file storage, in a folder or a bucket."""
