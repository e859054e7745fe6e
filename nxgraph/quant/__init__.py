"""Weight formats, one to a file."""
