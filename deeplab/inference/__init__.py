"""From an image of any size to a mask, over any backend."""
