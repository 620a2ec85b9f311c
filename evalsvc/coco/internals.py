"""Reject any use of pycocotools' internals, because ignoring one would give wrong results."""

from inspect import getattr_static
from typing import NoReturn


class UnsupportedAttribute:
    """A descriptor that raises `AttributeError` when it is read or set."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(_format_error(self._name, "read"))

    def __set__(self, instance: object, value: object) -> NoReturn:
        raise AttributeError(_format_error(self._name, "set"))


class OverrideGuard:
    """A base class whose subclasses may not override an `UnsupportedAttribute`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        reject_overrides(cls)


def reject_overrides(cls: type) -> None:
    """Raise `TypeError` if `cls` overrides an `UnsupportedAttribute` of a base class."""
    for base in cls.__mro__:
        for name, attribute in vars(base).items():
            is_unsupported = isinstance(attribute, UnsupportedAttribute)
            if is_unsupported and getattr_static(cls, name) is not attribute:
                raise TypeError(_format_error(name, "overridden"))


def _format_error(name: str, operation: str) -> str:
    return (
        f"{name} cannot be {operation}: it is an internal that evalsvc does not support. Use "
        "params, eval and stats, or keep pycocotools for this code. To replace the CocoEvaluator "
        "of torchvision or DETR, use evalsvc.coco.CocoEvaluator."
    )
