"""Checks of plain Python arguments. ctypes would truncate or misread bad ones silently."""

from collections.abc import Iterable
from numbers import Integral, Real

from octile.errors import ArgumentError, ArgumentTypeError

INT32_MAX = 2**31 - 1


def check_int(name: str, value: object, low: int, high: int = INT32_MAX) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise ArgumentTypeError(f"{name} must be an int, not {type(value).__name__}")
    if not low <= int(value) <= high:
        raise ArgumentError(f"{name} is {value}, but must be from {low} to {high}")


def check_float(name: str, value: object, low: float, high: float, remedy: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise ArgumentTypeError(f"{name} must be a number, not {type(value).__name__}")
    if not low <= float(value) <= high:
        raise ArgumentError(f"{name} is {value}, but must be from {low} to {high}{remedy}")


def check_bool(name: str, value: object) -> None:
    if not isinstance(value, int) or value not in (False, True):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}")


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    choices = tuple(choices)
    if value not in choices:
        allowed = ", ".join([repr(choice) for choice in choices])
        raise ArgumentError(f"{name} is {value!r}, but must be one of {allowed}")
