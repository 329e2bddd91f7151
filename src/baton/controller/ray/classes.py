"""The class that a group's ranks construct, also one that holds several roles."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from baton.controller.dispatch import (
    REGISTRATION,
    materialize,
    methods_of,
    registration_of,
)
from baton.controller.worker import Worker


class RayClassWithInitArgs:
    """A class, plain or `@ray.remote`, that each rank will construct with these arguments."""

    def __init__(self, cls: Any, *args: Any, **kwargs: Any) -> None:
        self.cls: type = getattr(cls, "__ray_actor_class__", cls)
        if not isinstance(self.cls, type):
            raise TypeError(f"{cls!r} is not a class. Pass the class, and then its arguments.")
        self.args = args
        self.kwargs = kwargs
        self.options: dict[str, Any] = dict(getattr(cls, "_default_options", {}))

    def update_options(self, options: Mapping[str, Any]) -> None:
        """Add Ray actor options. The pool decides the placement, CPUs and devices."""
        self.options.update(options)


class _Colocated(Worker):
    """Holds a worker for each role. A subclass has their methods, as `role_method`."""

    _roles: Mapping[str, type] = {}

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        for role, cls in self._roles.items():
            args, kwargs = materialize(arguments[role], deferred=False)
            self.fused_worker_dict[role] = cls(*args, **kwargs)
        for worker in self.fused_worker_dict.values():
            worker.fused_worker_dict = self.fused_worker_dict


class _Fused(_Colocated):
    """Has its roles' arguments in the class, and the roles as attributes."""

    _arguments: Mapping[str, Any] = {}

    def __init__(self) -> None:
        super().__init__(self._arguments)
        vars(self).update(self.fused_worker_dict)


def create_colocated_worker_cls(
    class_dict: Mapping[str, RayClassWithInitArgs],
) -> RayClassWithInitArgs:
    """One class that holds every role. `spawn` or `fuse` on its group gives each role its own."""
    colocated = RayClassWithInitArgs(_holder(class_dict, _Colocated), _arguments(class_dict))
    for recipe in class_dict.values():
        colocated.update_options(recipe.options)
    return colocated


create_colocated_worker_cls_fused = create_colocated_worker_cls


def create_colocated_worker_raw_cls(class_dict: Mapping[str, RayClassWithInitArgs]) -> type:
    """The same as a base class that takes no arguments, in which a role is `self.role`."""
    if taken := [role for role in class_dict if hasattr(_Fused, role)]:
        raise ValueError(f"A worker has an attribute {taken[0]} of its own. Rename that role.")
    return _holder(class_dict, _Fused, _arguments=_arguments(class_dict))


def _holder(class_dict: Mapping[str, RayClassWithInitArgs], base: type, **members: Any) -> type:
    members["_roles"] = {role: each.cls for role, each in class_dict.items()}
    for role, recipe in class_dict.items():
        for name, method in methods_of(recipe.cls).items():
            if f"{role}_{name}" in members:
                raise ValueError(
                    f"{role}_{name} would name a method of two roles. Rename the role {role}."
                )
            members[f"{role}_{name}"] = _forward(role, name, method)
    return type("_".join(class_dict), (base,), members)


def _arguments(class_dict: Mapping[str, RayClassWithInitArgs]) -> dict[str, Any]:
    return {role: (recipe.args, recipe.kwargs) for role, recipe in class_dict.items()}


def _forward(role: str, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def plain(self: Worker, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.fused_worker_dict[role], name)(*args, **kwargs)

    async def awaited(self: Worker, /, *args: Any, **kwargs: Any) -> Any:
        return await plain(self, *args, **kwargs)

    forward = awaited if inspect.iscoroutinefunction(method) else plain
    setattr(forward, REGISTRATION, registration_of(method))
    return forward
