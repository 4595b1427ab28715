"""How many standard errors a 95% confidence interval reaches."""

import math

import numpy as np

# Student's t at 97.5%. It is convex in 1/freedom, so interpolating errs on the wide side.
_T: dict[float, float] = {
    **{math.inf: 1.960, 30: 2.042, 15: 2.131, 10: 2.228, 7: 2.365},
    **{5: 2.571, 4: 2.776, 3: 3.182, 2: 4.303, 1: 12.706},
}


def t_quantile(freedom: float) -> float:
    return float(np.interp(1 / freedom, [1 / known for known in _T], list(_T.values())))
