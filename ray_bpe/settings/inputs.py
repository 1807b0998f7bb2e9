"""The settings that say what to read, and how to get text out of it."""

import codecs
import enum
from typing import Annotated, Any, Literal

from msgspec import Meta

from ray_bpe.settings.fields import SIZE, Group, Name, Positive, check_distinct, setting
from ray_bpe.settings.filters import Filters, canonical, conditions_of

Format = Literal["text", "jsonl", "json", "parquet", "arrow", "csv", "tsv", "unquoted-tsv", "wet"]
DatasetSplit = Literal["train", "validation", "test", "all"]
OnInvalid = Literal["error", "replace", "skip"]
Fields = Name | Annotated[list[Name], Meta(min_length=1)]


class _Default(enum.StrEnum):
    """A member equals its text, but shows that the user did not give the setting."""

    TEXT_FIELD = "text"


class Source(Group):
    """A named part of the corpus. How to read it defaults to the settings of the run."""

    name: Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z", max_length=100)]
    paths: tuple[Name, ...] = ()
    format: Format | None = None
    text_field: Fields | None = None
    where: Filters | None = None
    dataset_split: DatasetSplit | None = None
    encoding: Name | None = None
    weight: Annotated[float, Meta(ge=0, le=2**62)] | None = None
    share: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_bytes: Positive | None = setting(None, metavar=SIZE)
    parity_text: Name | None = None
    parity_ratio: Annotated[float, Meta(gt=0)] | None = None

    def check(self) -> None:
        if self.weight is not None and self.share is not None:
            raise ValueError(f"the source {self.name!r} has a weight and a share: keep one")
        _check_reading(self)


class ReadOptions(Group):
    """How to get text out of files."""

    format: Format | None = setting(None, "[default: by name and first bytes]")
    text_field: Fields = setting(
        _Default.TEXT_FIELD,
        "The field or column with the text; a.b if nested, a[].b in a list.",
        "NAME",
    )
    where: Filters = setting((), "Only records like 'language: en' or 'score: {min: 3}'.", "YAML")
    dataset_split: DatasetSplit | None = setting(None, "Of a dataset that has several.")
    encoding: Name = setting("utf-8", "Of text, JSON Lines and CSV.", "NAME")
    on_invalid: OnInvalid = setting("error", "For bad text and records.")
    separator: Name | None = setting(
        None, "What divides a text file's documents, or none.  [default: <|endoftext|>]", "TEXT"
    )

    def check(self) -> None:
        _check_reading(self)

    def __hash__(self) -> int:
        return hash((self.format, self.text_fields, self.encoding, self.on_invalid))

    @property
    def text_fields(self) -> tuple[str, ...]:
        return _listed(self.text_field)

    @property
    def optional_fields(self) -> list[str]:
        """A JSON record may lack these, so only a whole source shows that one is misspelt."""
        several = self.text_fields if len(self.text_fields) > 1 else ()
        return list(dict.fromkeys([*(canonical(self.where) or ()), *several]))

    @property
    def names_fields(self) -> bool:
        """Then no JSON or CSV file is taken for plain text, even among code."""
        return self.is_field_given or bool(self.where)

    @property
    def is_field_given(self) -> bool:
        return self.text_field is not _Default.TEXT_FIELD

    @property
    def one_split(self) -> str | None:
        return None if self.dataset_split == "all" else self.dataset_split

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")

    def for_source(self, source: Source) -> "ReadOptions":
        where = canonical(self.where if source.where is None else source.where)
        return ReadOptions(
            format=source.format or self.format,
            text_field=source.text_field or self.text_field,
            where=(where,) if where else (),
            dataset_split=source.dataset_split or self.dataset_split,
            encoding=codecs.lookup(source.encoding or self.encoding).name,
            on_invalid=self.on_invalid,
            separator=self.separator,
        )

    def stored_settings(self) -> dict[str, Any]:
        """One field is a bare name and no filter or split is no key, as stored counts have it."""
        fields = self.text_fields
        optional = {"where": canonical(self.where), "dataset_split": self.one_split}
        settings = vars(self) | optional
        settings["text_field"] = list(fields) if len(fields) > 1 else fields[0]
        if self.separator in (None, "none"):
            del settings["separator"]
        return {key: value for key, value in settings.items() if key not in optional or value}


class InputOptions(Group):
    """Where the corpus is, and how it is divided into work."""

    inputs: tuple[Name, ...] = setting((), is_url=True)
    sources: tuple[Source, ...] = ()
    seed: int = setting(0, "For the sample of a source with max_bytes.", "N")
    split_size: Positive | None = setting(
        None, "A unit of work.  [default: by the size of the corpus]", SIZE
    )
    input_storage_options: dict[str, Any] = setting({}, "the inputs", flag="--input-storage-option")

    def check(self) -> None:
        check_distinct("source", [source.name for source in self.sources])

    def all_sources(self) -> tuple[Source, ...]:
        """Plain `inputs` are one source, named "default"."""
        return (Source(name="default", paths=self.inputs),) if self.inputs else self.sources


class MixOptions(Group):
    """How much each source counts, beyond its own weight or share."""

    temperature: Annotated[float, Meta(ge=0.01, le=1e9)] | None = setting(
        None, "Give each source a share in proportion to its size to the power 1/T.", "T"
    )

    def check(self) -> None:
        if self.temperature and self.temperature < 1:
            raise ValueError(
                f"a temperature below 1 would favour the large sources: for the exponent "
                f"{self.temperature:g} give {1 / self.temperature:.3g}, or else give shares"
            )


def _listed(fields: str | list[str]) -> tuple[str, ...]:
    return (str(fields),) if isinstance(fields, str) else tuple(fields)


def _check_reading(settings: Source | ReadOptions) -> None:
    check_distinct("the text field", _listed(settings.text_field or []))
    conditions_of(settings.where)
    encoding = settings.encoding
    try:
        "".encode(codecs.lookup(encoding or "utf-8").name)
    except LookupError:
        raise ValueError(f"the encoding {encoding!r} is unknown: try utf-16 or cp1252") from None
