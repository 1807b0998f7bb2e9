"""This module decides how much each source of a run counts, and says so."""

import logging
from collections.abc import Mapping

from ray_bpe.corpus.totals import Totals
from ray_bpe.counts import mix
from ray_bpe.errors import InputError
from ray_bpe.jobs import run_record
from ray_bpe.logs import size_text
from ray_bpe.settings.inputs import InputOptions

log = logging.getLogger(__name__)


def weighting(options: InputOptions) -> list[object]:
    """Return the settings that the multipliers depend on, for a run's fingerprint."""
    weights = sorted((source.name, source.weight, source.share) for source in options.sources)
    return [*weights] if options.temperature is None else [*weights, options.temperature]


def multipliers(options: InputOptions, totals: Mapping[str, Totals]) -> dict[str, int]:
    if empty := [name for name, source in totals.items() if source.bytes == 0]:
        raise InputError(f"the counts of {empty[0]!r} hold no words: check --counts")
    _warn_of_temperature(options, totals)
    sizes = {name: total.bytes for name, total in totals.items()}
    found = mix.multipliers(options.sources, sizes, options.temperature)
    if len(totals) > 1:
        for name, used in run_record.corpus_facts(totals, found)["sources"].items():
            size, percent = size_text(used["bytes"]), 100 * used["share"]
            log.info("Mix: %s, %s × %d, is %.1f%%.", name, size, used["multiplier"], percent)
    return found


def _warn_of_temperature(options: InputOptions, totals: Mapping[str, Totals]) -> None:
    if options.temperature is None:
        return
    if len(totals.keys() - {source.name for source in options.sources if source.share}) < 2:
        log.warning("The temperature changes nothing: it needs two sources without a share.")
    elif options.temperature < 1:
        log.warning(
            "A temperature below 1 favours large sources. For the exponent %g, give %.3g.",
            *(options.temperature, 1 / options.temperature),
        )
