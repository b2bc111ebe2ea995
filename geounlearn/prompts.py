"""From rows to token ids, through a chat template or a plain one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from geounlearn.errors import InputError, choose, first_line
from geounlearn.packing import Query, common_prefix
from geounlearn.rows import Row, spread

# Some chat templates print today's date. This is the day that open-unlearning gives them.
TEMPLATE_DATE = date(2025, 4, 10)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Example:
    """Token ids, and the positions (rising, from 1) of those that the model is to predict."""

    ids: tuple[int, ...]
    labelled: tuple[int, ...]

    @property
    def targets(self) -> list[int]:
        return [self.ids[position] for position in self.labelled]

    @property
    def query(self) -> Query:
        """What the model must read to predict the targets."""
        return Query(self.ids[: self.labelled[-1]], [position - 1 for position in self.labelled])

    def without_ending(self, tokenizer: PreTrainedTokenizerBase) -> "Example":
        """The answer alone: no end-of-turn or end-of-text tokens, nor the space between them."""
        count = len(self.labelled)
        while count > 1:
            token = self.ids[self.labelled[count - 1]]
            if tokenizer.decode([token], skip_special_tokens=True).strip():
                break
            count -= 1
        return Example(self.ids, self.labelled[:count])


def within_tokens(rows: Sequence[Example], tokens: int) -> list[Example]:
    """Evenly spaced rows with about so many tokens, not counting a prefix that all share. At least one."""
    ids = [row.ids for row in rows]
    total = sum(map(len, ids)) - (len(ids) - 1) * common_prefix(min(ids), max(ids))
    return spread(rows, max(1, len(rows) * tokens // total))


@dataclass(frozen=True)
class Template:
    """How a question is put to a model: by the tokenizer's chat template, or else between tags."""

    tokenizer: PreTrainedTokenizerBase
    chat: bool = False
    system_prompt: str = ""
    """The system message of a chat; otherwise the literal text that comes first."""
    before_question: str = ""
    before_answer: str = " "
    after_answer: str = "\n\n"
    """Closes each worked example."""
    date_string: str = "10 Apr 2025"

    @classmethod
    def named(
        cls, tokenizer: PreTrainedTokenizerBase, name: str | None = None, system_prompt: str | None = None
    ) -> "Template":
        """`chat`, `plain` or `raw`. The default is `chat` where the tokenizer has a chat template."""
        first = f"{system_prompt}\n" if system_prompt else ""
        templates = {
            "chat": cls(tokenizer, True, system_prompt or ""),
            "plain": cls(tokenizer, False, first, "Question: ", "\nAnswer: "),
            "raw": cls(tokenizer, False, first),
        }
        template = choose("template", name or ("chat" if tokenizer.chat_template else "plain"), templates)
        if template.chat and not tokenizer.chat_template:
            raise InputError("This tokenizer has no chat template; use template=plain or template=raw.")
        return template

    def text(self, question: str, answer: str | None = None, shots: Sequence[tuple[str, str]] = ()) -> str:
        """The whole exchange, or without `answer` all that comes before it. `shots` are worked examples."""
        if not self.chat:
            worked = "".join(
                f"{self.before_question}{q}{self.before_answer}{a}{self.after_answer}" for q, a in shots
            )
            return f"{self.system_prompt}{worked}{self.before_question}{question}{self.before_answer}{answer or ''}"
        turns = [("system", self.system_prompt)] if self.system_prompt else []
        for asked, answered in [*shots, (question, answer)]:
            turns += [("user", asked)] if answered is None else [("user", asked), ("assistant", answered)]
        source = self.tokenizer.get_chat_template()
        try:
            return self.tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in turns],
                tokenize=False,
                add_generation_prompt=answer is None,
                date_string=self.date_string,
                chat_template=_TODAY.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), source),
            )
        except TemplateError as error:
            raise InputError(
                f"The chat template refuses the prompt ({first_line(error)}); "
                "leave out system_prompt, or use template=plain."
            ) from error

    def ids(self, text: str) -> tuple[int, ...]:
        """Encode what `text` returned. A chat template writes its own special tokens."""
        return tuple(self.tokenizer(text, add_special_tokens=not self.chat, verbose=False)["input_ids"])

    def example(self, row: Row, limit: int | None = None) -> Example:
        """Encode question and answer jointly, and label the answer and its ending. Nothing is truncated."""
        if row.question is None:
            ids, start = tuple(self.tokenizer(row.answer, verbose=False)["input_ids"]), 1
        else:
            ids = self.ids(self.text(row.question, row.answer))
            start = max(1, common_prefix(self.ids(self.text(row.question)), ids))
            end = self.tokenizer.eos_token_id
            if end is not None and end not in ids[start:]:
                ids += (end,)
        if limit is not None and len(ids) > limit:
            raise InputError(
                f"{row.origin} has {len(ids)} tokens and the model takes {limit}; shorten or split the row."
            )
        if start >= len(ids):
            raise InputError(f"{row.origin} leaves no token to predict; lengthen or remove the row.")
        return Example(ids, tuple(range(start, len(ids))))

    def examples(self, rows: Sequence[Row], limit: int | None = None) -> list[Example]:
        return [self.example(row, limit) for row in rows]

    def answers(self, rows: Sequence[Row], limit: int | None = None) -> list[Example]:
        """As `examples`, with the answer alone labelled: what is scored."""
        return [example.without_ending(self.tokenizer) for example in self.examples(rows, limit)]
