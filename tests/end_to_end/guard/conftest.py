import pytest
from guarding import Host


@pytest.fixture
def host(request):
    host = Host(*request.param)
    host.make({"project/last.pt": "step 200"})
    yield host
    host.remove()
