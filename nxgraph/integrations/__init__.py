"""Other libraries' interfaces to a loaded model."""
