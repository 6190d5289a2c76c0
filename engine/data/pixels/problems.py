"""What can be wrong with one image."""

MAX_PIXELS = 2**30  # OpenCV's own limit, which it checks before it allocates
NO_FILE = "no such file"
TOO_LARGE = f"above the limit of {MAX_PIXELS:,} pixels for one image"
NO_PICTURE = "not one picture"  # begins the problem of a sound file that is something else


class Unreadable(Exception):
    """Why one image cannot be used. The others go on."""


class NeedsTiles(Unreadable):
    """The image is too large to take whole, but may be read in tiles."""
