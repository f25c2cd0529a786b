"""Temporary changes to Megatron's objects."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def patched(target: object, **values: object) -> Iterator[None]:
    """Set attributes, and afterwards put back exactly what was there, a method of the class included."""
    own = vars(target)
    before = {name: own[name] for name in values if name in own}
    for name, value in values.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name in values:
            if name in before:
                setattr(target, name, before[name])
            else:
                delattr(target, name)
