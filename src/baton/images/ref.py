"""An image as the bytes of its file, which are read and decoded only when they are needed."""

from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, slots=True)
class ImageRef:
    """Equal where the bytes are. A pickle has them, once however often it holds the image."""

    digest: str  # of the bytes, as 32 hexadecimal digits
    width: int  # as a viewer shows it
    height: int
    path: str = field(default="", compare=False)  # of its own file, if it has one
    data: bytes = field(default=b"", compare=False, repr=False)

    @property
    def key(self) -> int:
        """What stands for its tokens where prefixes are compared. No token id is negative."""
        return -1 - int(self.digest[:15], 16)

    def read(self) -> bytes:
        return self.data or Path(self.path).read_bytes()

    def open(self) -> "Image":
        """In RGB, as a viewer shows it."""
        from PIL import Image

        return Image.open(BytesIO(self.read())).convert("RGB")

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageRef, (self.digest, self.width, self.height, self.path, self.read())

    def __deepcopy__(self, _: Any) -> Self:
        return self
