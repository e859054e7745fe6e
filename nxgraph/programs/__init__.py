"""A model as HLO programs. Nothing here needs a device or reads a weight."""
