"""What a study does: the keys of a preset."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from geounlearn.config import Config, Names, Seed
from geounlearn.extensions import Plugins


class Authors(Config):
    """How many authors play each role, and how many rows of each are used."""

    forget: PositiveInt
    unseen: PositiveInt
    retain: PositiveInt
    rows: PositiveInt
    first: NonNegativeInt = 0
    """The place in the split of the first forget author. The others follow, going round at its end."""
    source: Literal["split", "retain"] = "split"
    """`retain` takes the 20 retained authors whose rows have paraphrases, and then as many others as are needed."""
    facts: PositiveInt | None = None
    """So many of TOFU's real authors, and of its world facts, join the fine-tuning. The metrics read only those."""


class Passages(Config):
    """Text is cut into passages of at most `tokens`. A null count takes all that there are."""

    tokens: int = Field(ge=8)
    forget: PositiveInt | None = None
    unseen: PositiveInt
    retain: PositiveInt | None = None


class Finetuning(Config):
    lr: PositiveFloat
    epochs: PositiveInt
    batch_size: PositiveInt


class Preset(Plugins, extra="allow"):
    """docs/studies.md describes each key. The extra ones hold the settings of its attacks and custom metrics."""

    model: str
    never_knew: str | None = None
    pretrained: str | None = None
    tokenizer: str | None = None
    teach: Finetuning | None = None
    blocks: PositiveInt | None = None
    template: str | None = None
    system_prompt: str | None = None
    benchmark: Literal["tofu", "muse", "wmdp"] = "tofu"
    data: str | None = None
    split: str = "forget10"
    authors: Authors | None = None
    passages: Passages | None = None
    epochs: PositiveInt
    batch_size: PositiveInt
    micro_batch_size: PositiveInt | None = None
    gradient_checkpointing: bool = False
    bf16: bool = False
    stop_at: Annotated[float, Field(ge=0, le=1)] | Literal["never_knew"] = 0.1
    check_every: PositiveInt | None = None
    goal: float | None = None
    seed: Seed = 0
    seeds: PositiveInt = 1
    trials: PositiveInt | None = None
    early_stopping: bool = True
    controls: bool = True
    finalists: PositiveInt | None = None
    reported: Literal["all", "finalists"] = "all"
    methods: list[dict[str, Any]] = Field(min_length=1)
    objectives: Names | None = None
    geometries: Names | None = None
    forget_axis: str = "forget_extraction"
    retain_axis: str = "unseen_extraction"
    metrics: Names = []
    scored_rows: PositiveInt = 400
    general: str | None = None
    attacks: Names = []
    keep: Names = []

    @property
    def axes(self) -> dict[str, str]:
        return {"forget": self.forget_axis, "retain": self.retain_axis}
