"""Numbers as they appear in sentences and tables."""

import math


def loss(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:#.3g}".removesuffix(".").replace("-", "−")


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"


def signed(value: float, spec: str = ".2f") -> str:
    return f"{value:+{spec}}".replace("-", "−") if math.isfinite(value) else "–"
