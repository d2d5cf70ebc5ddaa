import pytest

from partseal.content import phi
from partseal.content.phi import fetching, model
from partseal.model.errors import InputError
from tests.support.programs import missing


@pytest.fixture(scope="session")
def phi_model():
    """The real model. It is downloaded once, as a user would."""
    try:
        if not (model.folder() / model.WORDS).exists():
            fetching.fetch(model.folder())
        phi.load()
    except InputError as error:
        missing(f"the phi detector's model ({error})")
