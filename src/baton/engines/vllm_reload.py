"""What vLLM's layerwise reload leaves undone: tensors that it would lose, and those it lacks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader.reload.layerwise import make_online_process_loader
from vllm.model_executor.model_loader.reload.meta import CopyCounter
from vllm.model_executor.model_loader.reload.utils import get_layer_tensors
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.models.interfaces import supports_multimodal

from baton.errors import SyncError


def random_tensors(model: Any, with_tower: bool) -> set[str]:
    """The names of all that vLLM starts with random values, and that text or images pass."""
    names = {name for name, _ in model.named_parameters()}
    for name, buffer in model.named_buffers():
        path, _, own = name.rpartition(".")
        layer = model.get_submodule(path)
        is_stored = own not in layer._non_persistent_buffers_set and buffer.is_floating_point()
        # Attention sets its cache's scales by itself.
        if is_stored and not is_deferred_attention_layer(layer):
            names.add(name)
    text = model.get_language_model() if supports_multimodal(model) and not with_tower else model
    prefix = next(f"{path}." for path, layer in model.named_modules() if layer is text)
    return names if text is model else {name for name in names if name.startswith(prefix)}


class DirectCopies(TorchFunctionMode):
    """Hands a model's own `weight.copy_(values)` to the reload, as for gpt-oss's experts and sinks.

    During a reload, weights have no memory and only their `weight_loader` keeps what it is given.
    Such a copy would be lost, and still be reported as loaded.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._places = {
            tensor.untyped_storage()._cdata: (path, layer, name, tensor)
            for path, layer in model.named_modules()
            for name, tensor in get_layer_tensors(layer).items()
            if tensor.is_meta
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_write = func in (Tensor.copy_, Tensor.__setitem__) and args[0].is_meta
        # Under that mode, vLLM is only counting what a `weight_loader` would write.
        if not is_write or isinstance(_get_current_dispatch_mode(), CopyCounter):
            return func(*args, **kwargs or {})
        target = args[0]
        if not (place := self._places.get(target.untyped_storage()._cdata)):
            return func(*args, **kwargs or {})
        path, layer, name, tensor = place
        is_whole = (target.shape, target.stride()) == (tensor.shape, tensor.stride())
        if func is not Tensor.copy_ or not is_whole:
            raise SyncError(
                f"vLLM fills {path}.{name} in parts and past its weight loader, so an update "
                "would be lost. Set rollout.engine=native."
            )
        tensor.weight_loader = default_weight_loader
        tensor.weight_loader = make_online_process_loader(layer, name)
        tensor.weight_loader(tensor, args[1])
        return target
