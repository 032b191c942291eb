"""From points to boxes."""
