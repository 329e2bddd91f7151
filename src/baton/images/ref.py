"""An image as the bytes of its file, which are read and decoded only when they are needed."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from baton.errors import DataError
from baton.images.files import ImageError, digest_of, read_file
from baton.images.spool import Extent, Spool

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
    extent: Extent | None = field(default=None, compare=False, repr=False)

    @property
    def key(self) -> int:
        """What stands for its tokens where prefixes are compared. No token id is negative."""
        return -1 - int(self.digest[:15], 16)

    def read(self) -> bytes:
        if self.extent:
            return self.extent.read()
        if self.data:
            return self.data
        try:
            if digest_of(data := read_file(self.path)) != self.digest:
                raise ImageError("has changed. Restore it")
        except ImageError as error:
            raise DataError(
                f"The image {self.path}, which was loaded earlier, now {error}, and start again."
            ) from None
        return data

    def open(self) -> "Image":
        """In RGB, as a viewer shows it."""
        from baton.images.decoding import decode

        return decode(self.read())

    def on_disk(self, spool: Spool) -> Self:
        """The same without bytes in memory."""
        if not self.data:
            return self
        return replace(self, data=b"", extent=None if self.path else spool.add(self.data))

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageRef, (self.digest, self.width, self.height, self.path, self.read())

    def __deepcopy__(self, _: Any) -> Self:
        return self
