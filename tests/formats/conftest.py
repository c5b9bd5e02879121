import functools

import pytest


@pytest.fixture(scope="session")
def written(open_case, tmp_path_factory):
    """Takes a key of VARIANTS, and gives the folders of the quantized miniature and of its original."""
    from .writers import VARIANTS

    @functools.cache
    def written(variant):
        family, write, _ = VARIANTS[variant]
        original = open_case(family).artifacts.source
        folder = tmp_path_factory.mktemp("formats") / variant
        write(original, folder)
        return folder, original

    return written
