"""What the linear and MoE benchmarks share: a race of one product, and its row in the table."""

from collections.abc import Iterable, Mapping

from benchmarks.ceilings import Ceilings
from benchmarks.timing import Calls

OURS = "ours"
TOLERANCE = 2e-2  # for int8 activations, rounded in blocks of up to 256
# Peers also round weights again, quantize attention's queries, or sum in FP16.
PEER_TOLERANCE = 5e-2


def columns(peers: Iterable[str]) -> dict[str, str]:
    """The columns that follow a case's own. `vs PEER` is the peer's time over ours."""
    result = {"ms": ".3f", "spread": ".0%", "GB/s": ".1f", "of read": ".0%"}
    result |= {"GMAC/s": ".0f", "of peak": ".0%"}
    ratios = {f"vs {peer}": ".2f" for peer in peers}
    return result | ratios | ({"vs fastest": ".2f"} if len(ratios) > 1 else {})


def measure(
    contenders: Mapping[str, Calls],
    ceilings: Ceilings,
    seconds: float,
    activations: str,
    weight_bytes: float,
    multiply_adds: int,
) -> dict[str, object]:
    """Contenders named `PEER/LAYOUT` count as one peer, with the time of the fastest layout."""
    timings, read_rate, peak_rate = ceilings.race(contenders, seconds, activations)
    ours = timings[OURS].seconds
    row: dict[str, object] = {
        "ms": 1e3 * ours,
        "spread": timings[OURS].spread,
        "GB/s": weight_bytes / ours / 1e9,
        "of read": weight_bytes / ours / read_rate,
        "read GB/s": read_rate / 1e9,
        "GMAC/s": multiply_adds / ours / 1e9,
    }
    if peak_rate is not None:
        row |= {"of peak": multiply_adds / ours / peak_rate, "peak GMAC/s": peak_rate / 1e9}
    ratios: dict[str, float] = {}
    for name, timing in timings.items():
        if name != OURS:
            for key in (f"vs {name.partition('/')[0]}", "vs fastest"):
                ratios[key] = min(timing.seconds / ours, ratios.get(key, float("inf")))
    details = {name: {"ms": 1e3 * t.seconds, "spread": t.spread} for name, t in timings.items()}
    return row | ratios | {"contenders": details}
