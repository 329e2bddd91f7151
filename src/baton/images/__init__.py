"""Images: references to their files, and the reading of whatever a user gives as one."""

from baton.images.parts import read_parts as read_parts
from baton.images.reading import read_image as read_image
from baton.images.ref import ImageRef as ImageRef
