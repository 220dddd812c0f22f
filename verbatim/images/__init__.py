"""All that is about images. A run on text imports none of it."""
