"""Image files: pictures as a viewer shows them, measured data with its own values, and tiles."""

from tfglow.images.pictures import grid, read_picture, write_picture

__all__ = ["grid", "read_picture", "write_picture"]
