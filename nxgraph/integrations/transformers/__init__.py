"""A loaded model in the shape that transformers' `generate` and `pipeline` drive. Needs torch."""
