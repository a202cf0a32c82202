"""What a sheet's number stands for. Only its format tells a date or a postcode from an amount."""

import operator as op
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import Any, TypeAlias

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel

NumberReader: TypeAlias = Callable[[str], Any]
"""From the number as the file spells it."""

# Quoted text, an escaped character, a colour or locale, padding, or one character.
_TOKEN = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|[_*].|.')
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+\.?\d*)\]")
_COMPARISONS = {"<=": op.le, ">=": op.ge, "<>": op.ne, "<": op.lt, ">": op.gt, "=": op.eq}
# Zeros in front, or a hyphen between digits.
_CODE = re.compile(r"0[0#]|[0#]\\?-[0#]")
_DIGITS = ("0", "#")
_MARKS_OF_AMOUNTS = (".", ",", "%", "?", "E", "e")
_MAX_INTEGER = 2**63


def choose_number_reader(number_format: str, epoch: datetime) -> NumberReader:
    # Unless the first section has a condition, the others are for negatives, zero and text.
    section, _, others = number_format.partition(";")
    read = _choose_for_section(section, epoch)
    condition = _CONDITION.search(section)
    if not condition:
        return read
    holds, bound = _COMPARISONS[condition[1]], float(condition[2])
    read_others = choose_number_reader(others, epoch)
    return lambda text: read(text) if holds(float(text), bound) else read_others(text)


def _choose_for_section(section: str, epoch: datetime) -> NumberReader:
    if is_date_format(section):
        return partial(_read_time, epoch=epoch, is_duration=is_timedelta_format(section))
    tokens = _TOKEN.findall(section)
    pattern = "".join(token for token in tokens if token in ("0", "#", "-", "\\-"))
    if _CODE.search(pattern) and not any(token in _MARKS_OF_AMOUNTS for token in tokens):
        return partial(_read_code, tokens=tokens)
    return _read_amount


def _read_amount(text: str) -> int | float:
    """A sheet has one type for all numbers, and may spell a long id with an exponent."""
    number = float(text)
    if not (number.is_integer() and abs(number) < _MAX_INTEGER):
        return number
    return int(text) if text.lstrip("-").isdigit() else int(Decimal(repr(number)))


def _read_time(text: str, epoch: datetime, is_duration: bool) -> Any:
    with suppress(OverflowError, ValueError):
        return from_excel(float(text), epoch, is_duration)
    return _read_amount(text)  # no calendar reaches that far


def _read_code(text: str, tokens: list[str]) -> Any:
    """As the sheet shows it: 2134 under `00000` is 02134."""
    number = _read_amount(text)
    if not isinstance(number, int) or number < 0:
        return number
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    shown, digits = list(map(_show_token, tokens)), str(number)
    for index in reversed(places):
        taken = digits if index == places[0] else digits[-1:]
        shown[index], digits = taken or shown[index], digits[:-1]
    return "".join(shown)


def _show_token(token: str) -> str:
    """Where no digit takes its place."""
    if token[0] in '"\\':
        return token[1:].removesuffix('"')
    return "" if token[0] in "#[_*" else token
