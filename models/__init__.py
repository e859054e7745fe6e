"""One file for each architecture. Every file here is found by itself."""
