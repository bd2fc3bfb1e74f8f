"""The file storage, in a folder or a bucket, and the blobs that rows keep in it."""
