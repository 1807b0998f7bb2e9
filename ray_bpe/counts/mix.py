"""Weights, shares and a temperature, made into multipliers that round no count."""

import decimal
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import msgspec

from ray_bpe.corpus.totals import Totals
from ray_bpe.errors import ConfigError, InputError
from ray_bpe.limits import MAX_WEIGHTED_BYTES
from ray_bpe.logs import log, size_text
from ray_bpe.settings.inputs import Source

_SHARE_TOLERANCE = Fraction(1, 1000)  # relative, for each source
_SUM_TOLERANCE = Fraction(15, 1000)  # so that three shares of 0.33 are thirds


def check_shares(
    sources: Sequence[Source], names: Sequence[str], temperature: float | None = None
) -> None:
    """`names` are the sources in use. Those with no share divide what the shares leave."""
    shares = _shares(sources)
    if temperature not in (None, 1) and len(set(names) - set(shares)) < 2:
        raise ConfigError(
            "the temperature needs two sources without a share, and plain inputs are one: list "
            "sources in a config file, or drop it"
        )
    total = sum(shares.values(), Fraction())
    if set(names) - set(shares):
        if total >= 1:
            raise ConfigError(
                f"the shares add up to {float(total):g} and leave nothing for "
                f"{min(set(names) - set(shares))!r}: lower them, or give it weight 0"
            )
    elif abs(total - 1) > _SUM_TOLERANCE:
        raise ConfigError(f"the shares add up to {float(total):g}: make them add up to 1")


class Mix:
    """How much each source counts, which is known once their sizes are."""

    def __init__(
        self, sources: Sequence[Source], totals: Mapping[str, Totals], temperature: float | None
    ) -> None:
        if empty := [name for name, source in totals.items() if source.bytes == 0]:
            raise InputError(f"the counts of {empty[0]!r} hold no words: check --counts")
        self.totals, sizes = totals, {name: total.bytes for name, total in totals.items()}
        self.multipliers = found = multipliers(sources, sizes, temperature)
        weighted = sum(found[name] * size for name, size in sizes.items())
        self.shares = {name: found[name] * size / weighted for name, size in sizes.items()}
        for name, share in self.shares.items() if len(sizes) > 1 else ():
            size = size_text(sizes[name])
            log.info("Mix: %s, %s × %d, is %.1f%%.", name, size, found[name], 100 * share)

    def record(self) -> dict[str, Any]:
        """Return what `run.json` says of the corpus."""
        sources = {
            name: {"multiplier": self.multipliers[name], "share": round(self.shares[name], 6)}
            | msgspec.structs.asdict(totals)
            for name, totals in self.totals.items()
        }
        whole = sum(self.totals.values(), Totals())
        return {"bytes": whole.bytes, "documents": whole.documents, "sources": sources}


def weighting(sources: Sequence[Source], temperature: float | None) -> list[object]:
    """Return the settings that the multipliers depend on, for a run's fingerprint."""
    weights = sorted((source.name, source.weight, source.share) for source in sources)
    return [*weights] if temperature is None else [*weights, temperature]


def multipliers(
    sources: Sequence[Source], sizes: Mapping[str, int], temperature: float | None = None
) -> dict[str, int]:
    """`sizes` has the bytes of each source in use. Whole weights are their own multipliers."""
    shares, weights = _shares_and_weights(sources, sizes, temperature)
    scale = math.lcm(*(weight.denominator for weight in weights.values()))
    result = {name: int(weight * scale) for name, weight in weights.items()}
    if shares:
        result = _with_shares(result, shares, sizes)
    if sum(result[name] * size for name, size in sizes.items()) > MAX_WEIGHTED_BYTES:
        raise ConfigError(
            f"with the multipliers {result}, counts could overflow 64 bits: use smaller counts, "
            "weights with fewer digits, or a temperature nearer 1"
        )
    return result


def exact_shares(
    sources: Sequence[Source], sizes: Mapping[str, int], temperature: float | None
) -> dict[str, Fraction]:
    """Return what the multipliers come close to. The shares add up to 1."""
    shares, weights = _shares_and_weights(sources, sizes, temperature)
    rest, weighted = 1 - sum(shares.values()), sum(w * sizes[name] for name, w in weights.items())
    shares |= {name: rest * w * sizes[name] / weighted for name, w in weights.items()}
    return {name: shares[name] / sum(shares.values()) for name in sizes}


def _shares_and_weights(
    sources: Sequence[Source], sizes: Mapping[str, int], temperature: float | None
) -> tuple[dict[str, Fraction], dict[str, Fraction]]:
    """Each source has one of the two. A temperature turns weights into shares."""
    shares = _shares(sources)
    given = {source.name: Fraction(str(source.weight or 1)) for source in sources}
    weights = {name: given.get(name, Fraction(1)) for name in sizes if name not in shares}
    if weights and temperature not in (None, 1):
        rest = 1 - sum(shares.values(), Fraction())
        tempered = {name: _root(w * sizes[name], temperature or 1) for name, w in weights.items()}
        total = sum(tempered.values())
        shares, weights = shares | {name: rest * x / total for name, x in tempered.items()}, {}
    return shares, weights


def _shares(sources: Sequence[Source]) -> dict[str, Fraction]:
    return {source.name: Fraction(str(source.share)) for source in sources if source.share}


def _root(size: Fraction, degree: float) -> Fraction:
    """Decimal arithmetic is the same on every machine, and a float's power is not."""
    exact = decimal.Context(prec=30, rounding=decimal.ROUND_HALF_EVEN)
    exponent = exact.divide(1, decimal.Decimal(str(degree)))
    return Fraction(exact.power(exact.divide(size.numerator, size.denominator), exponent))


def _with_shares(
    weighted: dict[str, int], shares: dict[str, Fraction], sizes: Mapping[str, int]
) -> dict[str, int]:
    """The smallest multipliers that are within the tolerance. Weights keep their exact ratios."""
    ideal: dict[str | None, Fraction] = {name: shares[name] / sizes[name] for name in shares}
    if weighted:
        rest = sum(weight * sizes[name] for name, weight in weighted.items())
        ideal[None] = (1 - sum(shares.values(), Fraction())) / rest
    least, scale = min(ideal.values()), 1
    while True:
        exact = {name: scale * value / least for name, value in ideal.items()}
        if all(abs(round(value) - value) <= value * _SHARE_TOLERANCE for value in exact.values()):
            break
        scale += 1
    return {
        name: weighted[name] * round(exact[None]) if name in weighted else round(exact[name])
        for name in sizes
    }
