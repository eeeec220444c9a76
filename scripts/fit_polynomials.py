"""Prints the coefficients in tile/polynomials.cuh, and the weighted error of each fit."""

import math

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]


def fit(name: str, x: Values, y: Values, weight: Values, terms: int) -> None:
    """Minimises the largest weighted error, by Lawson's reweighted least squares."""
    powers = np.vander(x / x.max(), terms) * weight[:, None]
    emphasis = np.ones_like(x)
    for _ in range(300):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(powers * root[:, None], y * weight * root, rcond=None)[0]
        error = np.abs(powers @ solution - y * weight)
        emphasis *= error / (emphasis @ error)
    coefficients = (solution / x.max() ** np.arange(terms)[::-1]).astype(np.float32)
    print(f"{name}: 2^{math.log2(error.max()):.1f}", ", ".join(f"{c!s}F" for c in coefficients))


def main() -> None:
    unit = np.linspace(1e-4, 1, 2000)
    erfc = np.vectorize(math.erfc)

    x = 13.25 * unit
    t = 1 / (1 + x / 3.25)
    ratio = erfc(x / math.sqrt(2)) / 2 * np.exp(x * x / 2) / t
    fit("normal_tail", t, ratio, 1 / ratio, 6)

    x = 4 * unit
    fit("log2_erfc", x, np.log2(erfc(x)) / x, math.log(2) * x * erfc(x) / (1 - erfc(x)), 5)

    s = unit / 3
    ratio = np.log2((1 + s) / (1 - s)) / s
    fit("log2_ratio", s * s, ratio, 1 / ratio, 5)

    turn = unit / 2
    ratio = np.sin(math.pi * turn) / turn
    fit("sin_pi", turn * turn, ratio, 1 / ratio, 5)


if __name__ == "__main__":
    main()
