import pytest
from gpu_devices import TIERS, Emulated, gpu_params


def selecting(params):
    @pytest.fixture(params=params)
    def fixture(request):
        with request.param.selected():
            yield request.param

    return fixture


tier = selecting(gpu_params(TIERS))  # Each tier forced in turn, emulated and on a card.
gpu = selecting(gpu_params([None]))  # The plan's own choice, emulated and on a card.
emulated = selecting([pytest.param(Emulated(), id="emulated", marks=pytest.mark.emulated)])
