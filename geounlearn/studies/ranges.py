"""A range of values to search, as a preset writes it."""

from collections.abc import Mapping
from typing import Any

from geounlearn.config import Config, in_section, listed
from geounlearn.errors import InputError


class Range(Config):
    low: int | float
    high: int | float
    """Where both ends are whole numbers, so are the values."""
    log: bool | None = None
    """By default for a positive range that spans a factor of 10 or more."""

    @classmethod
    def read(cls, key: str, value: Any) -> "Range | None":
        """None for any other value, such as a trainer's own dictionary."""
        if not isinstance(value, Mapping) or not {"low", "high", "min", "max"} & value.keys():
            return None
        try:
            found = cls(**value)
        except InputError as error:
            raise in_section(key, error) from None
        if found.low >= found.high or (found.log and found.low <= 0):
            raise InputError(f"{key} is {dict(value)}; give low below high, and above 0 on a log scale.")
        return found

    @property
    def is_log(self) -> bool:
        return self.low > 0 and self.high / self.low > 9.999 if self.log is None else self.log

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def rounded(self, value: float) -> float:
        """To three digits, so that a paper can print the very value that ran."""
        return round(value) if self.is_whole else min(max(float(f"{value:.3g}"), self.low), self.high)

    def at(self, share: float) -> float:
        """The value so far along it."""
        if self.is_log:
            return self.rounded(self.low * (self.high / self.low) ** share)
        return self.rounded(self.low + share * (self.high - self.low))


def scaled(values: Any, factor: float) -> Any:
    """A range, a list or one number, times `factor`."""
    if (found := Range.read("lr", values)) is None:
        return [value * factor for value in listed(values)]
    return {"low": found.low * factor, "high": found.high * factor, "log": found.is_log}
