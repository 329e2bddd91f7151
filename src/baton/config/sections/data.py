"""The keys of `data`."""

from typing import Any, Literal

from baton.config.sections.values import (
    Count,
    CountOrZero,
    DataSource,
    PositiveOrZero,
    Section,
    Text,
)


class DataConfig(Section):
    """The prompts. See [Data](data.md)."""

    train: DataSource | None = None
    """[Files or a Hub data set](data.md#sources) to train on, in Python rows or a table, or
    a [stream](prompts.md#streams)."""
    val: DataSource | None = None
    """The same for validation and `baton eval`."""
    weights: list[PositiveOrZero] | None = None
    """The [share of a step](prompts.md#mixtures) for each entry of `data.train`. Default: by their
    rows, or equal with a stream among them."""
    curriculum: bool = False
    """[Draw less often](prompts.md#a-curriculum) the prompts whose responses all get one reward."""
    max_train_rows: Count | None = None
    """Read only [so many rows](data.md#sources) of `data.train`. Default: all."""
    max_val_rows: Count | None = None
    """The same for `data.val`. Default: all."""
    subset: Literal["first", "random"] | None = None
    """Which rows those two limits keep, of all entries as one set. Default: each entry's first."""
    subset_seed: CountOrZero | None = None
    """Decides the `random` subset. Default: 0."""
    prompt_key: Text | None = None
    """The prompt's [column](data.md#columns). Default: by name."""
    prompt_template: Text | None = None
    """[Jinja over a row's columns](data.md#a-prompt-of-your-own), or a file with it, which gives
    the prompt. Default: by the columns' names."""
    answer_key: Text | None = None
    """The reference's column, or for `baton sft` the reply's. Default: by name."""
    image_key: Text | None = None
    """The column with [a row's images](data.md#images). Default: `images` or `image`."""
    image_folder: Text | None = None
    """Where the images' relative paths start. Default: the data file's folder."""
    fetch_images: bool = False
    """Download the images that the data names by an `http` or `https` address."""
    agent_key: Text | None = None
    """A column that may name [each row's agent](agents.md#an-agent-for-each-row) as code."""
    system_prompt: str | None = None
    """The first message, unless a row starts with a system message of its own."""
    max_prompt_tokens: Count | None = None
    """Longer prompts are dropped and counted. Default: what the context leaves."""
    max_row_tokens: Count | None = None
    """`baton sft` and `baton dpo` drop and count longer rows. Default: the model's context."""
    shuffle: bool = True
    """A new order each epoch."""
    raw_text: bool = False
    """Apply no [chat template](data.md#templates). Prompts must then be strings."""
    chat_template: Text | None = None
    """A Jinja file or Jinja text. Default: the tokenizer's."""
    template_kwargs: dict[str, Any] = {}
    """Variables for the template, such as `{enable_thinking: false}`."""
