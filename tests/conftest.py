import pytest


@pytest.fixture(autouse=True, scope="session")
def _verify_each_pass():
    from quantize.passes import compilation

    compilation.VERIFIES = True
