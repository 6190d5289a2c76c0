"""The one way from a file to pixels, and the cache that keeps them."""
