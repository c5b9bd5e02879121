"""Student's t, from which the accuracy gate and the speed gate take their intervals."""

import functools


@functools.cache
def t_quantile(tail: float, freedom: float) -> float:
    """The value that Student's t, with these degrees of freedom, exceeds with the probability `tail`."""
    # Imported here because most commands never need it. scipy.stats would take far longer to import.
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, tail))
