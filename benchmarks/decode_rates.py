"""Fits the expected decode rate to decode_rates.toml, and predicts each row from a fit that leaves it out.

    python benchmarks/decode_rates.py

A step takes the time to read its bytes at a share of the bandwidth, plus a fixed time for each layer. Exits 1 if fewer
than 10 rows are predicted within 20%, or if sparkserve/planning/speed.py holds other constants than the fit's.
"""

import math
import sys
import tomllib
from pathlib import Path

from sparkserve.hardware import named
from sparkserve.planning import speed

TOLERANCE = 0.2
TARGET = 10


def time_reading(row):
    return row["step_gb"] / named.load_machine(row["hardware"]).gpus[0].bandwidth_gb_s


def fit_constants(rows):
    """Least squares of each step's relative error, so that a slow model counts no more than a fast one."""
    # A rate above the ceiling cannot be of the weights as published, so it is predicted but never fitted to.
    rows = [row for row in rows if time_reading(row) * row["tok_s"] <= 1]
    reading = [time_reading(row) * row["tok_s"] for row in rows]
    layers = [row["layers"] * row["tok_s"] for row in rows]
    # We want slowdown * reading + layer_seconds * layers to be 1 for each row. These are the normal equations.
    rr, rl, ll = sum_products(reading, reading), sum_products(reading, layers), sum_products(layers, layers)
    slowdown = (sum(reading) * ll - sum(layers) * rl) / (rr * ll - rl * rl)
    return 1 / slowdown, (sum(layers) - slowdown * rl) / ll


def sum_products(first, second):
    return sum(a * b for a, b in zip(first, second, strict=True))


def show_prediction(row, rows):
    """Returns the prediction over the real rate."""
    predicted = speed.predict_rate(time_reading(row), row["layers"], *fit_constants(rows))
    ratio = predicted / row["tok_s"]
    print(f"{row['hardware']:13} {row['model']:34} {row['tok_s']:6.1f} {predicted:9.1f} {ratio - 1:+6.0%}")
    return ratio


def main():
    data = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    rows = data["fitted"]
    print(f"{'Each left out of the fit':48} {'tok/s':>6} {'predicted':>9}")
    ratios = [show_prediction(row, [other for other in rows if other is not row]) for row in rows]
    print("Never in the fit")
    for row in data["unseen"]:
        show_prediction(row, rows)
    near = sum(abs(ratio - 1) <= TOLERANCE for ratio in ratios)
    efficiency, layer_seconds = fit_constants(rows)
    print(f"\n{near} of {len(rows)} within {TOLERANCE:.0%} (target: {TARGET})")
    print(f"Real rates were {1 / max(ratios):.2f} to {1 / min(ratios):.2f} times the prediction.")
    print(f"All rows give {efficiency:.3f} of the bandwidth and {layer_seconds * 1e6:.1f} microseconds for a layer.")
    pairs = (efficiency, speed.EFFICIENCY), (layer_seconds, speed.LAYER_SECONDS)
    return int(near < TARGET or not all(math.isclose(*pair, rel_tol=0.01) for pair in pairs))


if __name__ == "__main__":
    sys.exit(main())
