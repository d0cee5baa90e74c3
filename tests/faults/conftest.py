import pytest


@pytest.fixture
def tally(request):
    """Prints what a test counted, for `pytest -s`."""

    def show(**counts):
        figures = ", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in counts.items())
        print(f"\n{request.node.name}: {figures}")

    return show
