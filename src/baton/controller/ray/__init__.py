"""Pools and worker groups on Ray. No other package imports it."""

from baton.controller.ray.classes import (
    RayClassWithInitArgs,
    create_colocated_worker_cls,
    create_colocated_worker_cls_fused,
    create_colocated_worker_raw_cls,
)
from baton.controller.ray.cluster import connect
from baton.controller.ray.group import RayWorkerGroup
from baton.controller.ray.pool import RayResourcePool, merge_resource_pool, split_resource_pool
from baton.controller.ray.role_pools import ResourcePoolManager

__all__ = [
    "RayClassWithInitArgs",
    "RayResourcePool",
    "RayWorkerGroup",
    "ResourcePoolManager",
    "connect",
    "create_colocated_worker_cls",
    "create_colocated_worker_cls_fused",
    "create_colocated_worker_raw_cls",
    "merge_resource_pool",
    "split_resource_pool",
]
