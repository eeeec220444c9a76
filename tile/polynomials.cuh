// Minimax fits, highest power first, from scripts/fit_polynomials.py. The CPU uses some of them
// too.
#pragma once

namespace tile::polynomials {

/// P(Z > x) = t p(t) exp(-x^2 / 2) for a standard normal Z, with t = 1 / (1 + x * normal_scale).
inline constexpr float normal_tail[] = {-0.07580221F, 0.19145826F, 0.0054806033F,
                                        0.13726915F,  0.1185772F,  0.1230151F};
inline constexpr float normal_scale = 1 / 3.25F;

/// log2(erfc(x)) = x p(x) for x >= 0, closely enough for 1 - erfc(x).
inline constexpr float log2_erfc[] = {-0.0029961292F, 0.029797375F, -0.14893708F, -0.91837645F,
                                      -1.6279082F};

/// log2((1 + s) / (1 - s)) = s p(s^2) for |s| <= 1/3.
inline constexpr float log2_ratio[] = {0.4065306F, 0.40338564F, 0.57743746F, 0.96179163F, 2.88539F};

/// sin(pi x) = x p(x^2) for |x| <= 1/2.
inline constexpr float sin_pi[] = {0.07756026F, -0.59824204F, 2.5500698F, -5.16771F, 3.1415927F};

/// expm1(x) / x by its Taylor series, for |x| below 1/4.
inline constexpr float expm1_ratio[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1};

}  // namespace tile::polynomials
