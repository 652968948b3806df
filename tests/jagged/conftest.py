import pytest


@pytest.fixture(params=["cpu", "interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request):
    return request.param
