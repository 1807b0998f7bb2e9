"""This module renders a trained tokenizer's folder, in every format that holds it exactly."""

import logging
from collections.abc import Mapping

from ray_bpe.errors import FormatError
from ray_bpe.formats.export import Export
from ray_bpe.formats.table import FORMATS, Holds
from ray_bpe.tokenizer.model import Model

log = logging.getLogger(__name__)

# The format that holds everything comes last: a folder is complete once that file is there.
_PUBLISHED = sorted(
    (row for row in FORMATS.values() if row.files), key=lambda row: row.holds == Holds.ALL
)
FILE_NAMES = tuple(name for row in _PUBLISHED for name in row.files)


def render_folder(model: Model) -> tuple[dict[str, bytes], dict[str, str]]:
    """Return each file's content in the order of writing, and the reason for each left out."""
    export = Export(model)
    files: dict[str, bytes] = {}
    reasons: dict[str, str] = {}
    for row in _PUBLISHED:
        try:
            files |= export.render(row)
        except FormatError as error:
            reasons |= dict.fromkeys(row.files, str(error))
    export.log_warnings()
    return files, reasons


def files_left_out(model: Model) -> dict[str, str]:
    """Give the reason for each file that the model's folder would lack."""
    export, reasons = Export(model), dict[str, str]()
    for row in _PUBLISHED[:-1]:
        try:
            export.render(row)
        except FormatError as error:
            reasons |= dict.fromkeys(row.files, str(error))
    return reasons


def warn_of_left_out(reasons: Mapping[str, str], is_forecast: bool = False) -> None:
    """Give each reason once, with all the files that it keeps out."""
    for reason in dict.fromkeys(reasons.values()):
        *others, last = (name for name in reasons if reasons[name] == reason)
        names = f"{', '.join(others)} and {last}" if others else last
        verb = "will not be" if is_forecast else "are not" if others else "is not"
        log.warning("%s %s written: %s.", names, verb, reason)
