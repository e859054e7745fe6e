"""From prompts to token ids, and from new tokens back to text."""
