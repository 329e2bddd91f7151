"""Images: references to their files, and the reading of whatever a user gives as one.

Reward workers import this package, so it loads Pillow only for the first image.
"""

from baton.images.parts import read_parts as read_parts
from baton.images.reading import read_image as read_image
from baton.images.ref import ImageRef as ImageRef
