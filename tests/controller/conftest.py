from contextlib import ExitStack

import pytest


@pytest.fixture(scope="package")
def cluster():
    from baton.controller.ray import connect

    with connect("local", num_gpus=8, num_cpus=2):
        yield


@pytest.fixture
def make_pool(cluster):
    from baton.controller.ray import RayResourcePool

    with ExitStack() as stack:

        def make(counts, **settings):
            pool = RayResourcePool(counts, **settings)
            stack.callback(pool.release)
            return pool

        yield make


@pytest.fixture
def make_group(make_pool):
    """A Ray group on `pool`, or on so many CPU slots of its own."""
    from baton.controller.ray import RayClassWithInitArgs, RayWorkerGroup

    with ExitStack() as stack:

        def make(pool, cls, *args, **settings):
            if isinstance(pool, int):
                pool = make_pool([pool], use_gpu=False)
            if not isinstance(cls, RayClassWithInitArgs):
                cls = RayClassWithInitArgs(cls, *args)
            return stack.enter_context(RayWorkerGroup(pool, cls, **settings))

        yield make
