"""One file for each architecture. The registry finds every file here, so there is no list to edit."""
