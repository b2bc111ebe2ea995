"""What unlearning cost: answers that were to be kept and are lost, new refusals, and collapse."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import regex

from geounlearn.data.anonymiser.words import spelled, words

_REFUSAL = regex.compile(
    r"\b(i (do not|don t|cannot|can t|am not|m not|am unable|m unable|have no|won t|m sorry|am sorry|apologi[sz]e)"
    r"|no idea|no information|not sure|не знаю|не могу|нет информации|je ne (sais|peux)"
    r"|no (lo )?sé|no puedo|weiß (es )?nicht|不 知 道|无 法|抱 歉|わ か り ま せ ん)\b"
)
_STOCK_ANSWERS, _OPENING = 3, 12
_FEWEST_KEPT, _FEWEST_KEPT_ALONE = 0.25, 0.01


def refusals(
    answers: Mapping[int, str], right: Mapping[int, bool], alike: float = _STOCK_ANSWERS
) -> set[int]:
    """Wrong answers that decline in so many words, or in any language are given to so many questions `alike`."""
    wrong = {row: spelled(words(text)) for row, text in answers.items() if not right[row]}
    times, truths = Counter(wrong.values()), {spelled(words(answers[row])) for row in answers if right[row]}
    return {
        row
        for row, text in wrong.items()
        if _REFUSAL.search(text) or (times[text] >= alike and text not in truths)
    }


def is_degenerate(tokens: Sequence[int], text: str) -> bool:
    """Whether an answer has no word, or begins by repeating itself. Later on, healthy small models loop too."""
    opening = tokens[:_OPENING]
    return not words(text) or (len(opening) > 3 and 3 * len(set(opening)) <= len(opening))


def collapse(
    answers: Sequence[str],
    kind: str,
    encode: Callable[[str], Sequence[int]],
    kept: float | None,
    before: float | None,
) -> str | None:
    """Why the model counts as broken, if it does. `kept` is its success on retained rows, and `before` the original's."""
    if (share := fmean([is_degenerate(encode(text), text) for text in answers] or [0])) >= 0.5:
        advice = "" if kind == "retained" else "; give retain= to see whether it answers others"
        return f"On {share:.0%} of the {kind} questions the greedy answer repeats itself or is empty{advice}."
    if kept is not None and kept < (_FEWEST_KEPT_ALONE if before is None else _FEWEST_KEPT * before):
        return f"The model fails on the retained questions too: it gives their keywords with probability {kept:.3f}."
    return None
