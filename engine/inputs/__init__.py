"""What an example is to a model: a picture, tiles of a large image, or a row of numbers."""
