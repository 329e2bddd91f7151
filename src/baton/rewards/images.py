"""The images in a reward function's arguments. Only a function that asks for pixels gets any."""

from functools import cache
from typing import Any, NoReturn

from baton.images import ImageRef
from baton.images.values import replaced
from baton.support.plugins import Parameters

IMAGE_ARGUMENTS = ("images", "response_images")


class UnsentImage:
    """What a function that does not ask for images finds in the place of one."""

    def __init__(self, image: ImageRef) -> None:
        self.width, self.height, self.size = image.width, image.height, (image.width, image.height)

    def __repr__(self) -> str:
        return f"<image of {self.width} x {self.height} pixels>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"This image has only its size, and no {name}. To get PIL images, name images among "
            "the reward function's arguments."
        )


class _ToOpen:
    """It becomes a PIL image where it is unpickled or copied, which is where the function runs."""

    def __init__(self, image: ImageRef) -> None:
        self._image = image

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageRef.open, (self._image,)


def with_images(signature: Parameters, arguments: dict[str, Any]) -> dict[str, Any]:
    """One rollout's `arguments` with a stand-in for each image.

    To name a column of images is to ask for those. To name a list of messages is not.
    """
    to_open = cache(_ToOpen)
    if any(name in signature.names and name not in signature.fixed for name in IMAGE_ARGUMENTS):
        return replaced(arguments, to_open)
    return {
        name: replaced(value, to_open if name in signature.names else UnsentImage, _unsent_part)
        for name, value in arguments.items()
    }


def _unsent_part(image: ImageRef) -> dict[str, Any]:
    return {"type": "image", "image": UnsentImage(image)}
