import random
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so that each test has its own repeatable cases."""
    return random.Random(request.node.name)


@pytest.fixture(scope="session")
def real_documents():
    """Real English and code with no download: the first modules of the standard library."""
    folder = Path(random.__file__).parent
    return [path.read_text("utf-8") for path in sorted(folder.glob("*.py"))[:25]]
