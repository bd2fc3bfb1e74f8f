"""HTTP plumbing for the views: keys, uploads, headers, pages and errors."""
