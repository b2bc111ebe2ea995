"""Words, in any script and any letter case."""

import unicodedata
from collections.abc import Iterable, Sequence

import regex

# These scripts put no space between words, so each of their characters counts as one.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{UNSPACED}]"
_WORD = regex.compile(rf"{LETTER}+|{UNSPACED}", regex.V1)
TAKES_NO_SPACE = regex.compile(rf"""(?:\A|\s|\s["']|[“‘(\[：，]|{UNSPACED})\Z""")


def joined(start: str, rest: str) -> str:
    return start + " " * (not TAKES_NO_SPACE.search(start)) + rest


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def stem_of(word: str, letters: int | None = 6) -> str:
    """What the forms of a word have in common, roughly."""
    return word[:letters].rstrip("s")


def spelled(parts: Iterable[str]) -> str:
    """A form in which `in` finds whole words only."""
    return f" {' '.join(parts)} "


def holds(text: str, phrase: str) -> bool:
    """Whether the words of `phrase` stand one after another in `text`."""
    return spelled(words(phrase)) in spelled(words(text))


def share_held(text: str, phrases: Sequence[str]) -> float:
    return sum(holds(text, phrase) for phrase in phrases) / len(phrases)


def whole(phrases: Iterable[str], ignore_case: bool = False) -> regex.Pattern:
    """Matches any of the phrases as written, the longest first, and never inside a word."""
    options = "|".join(regex.escape(phrase) for phrase in sorted(phrases, key=len, reverse=True))
    edge = rf"(?!(?<={LETTER}){LETTER})"
    return regex.compile(rf"{edge}(?:{options or '(?!)'}){edge}", regex.V1 | (regex.I if ignore_case else 0))
