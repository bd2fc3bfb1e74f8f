import pytest

from engine import LoRARequest
from tests.adapters import make_adapter

KINDS = {
    "plain": {},
    "queries and values": {"target_modules": ["q_proj", "v_proj"], "r": 1, "dtype": "float16"},
    "mixed": {
        "r": 8,
        "use_rslora": True,
        "dtype": "bfloat16",
        "rank_pattern": {"k_proj": 3, r"^model\.layers\.1\.mlp\.up_proj": 11},
        "alpha_pattern": {r"layers\.0\..*_proj": 2.5, "down_proj": 1},
    },
    "wide, in one layer": {"r": 40, "target_modules": ["o_proj", "gate_proj"], "layers_to_transform": [1]},
}


@pytest.fixture(scope="session")
def adapted(tiny, tmp_path_factory):
    """peft's model for each of some requests."""
    models = {}
    for number, (name, settings) in enumerate(KINDS.items(), 1):
        folder = tmp_path_factory.mktemp("adapter")
        models[LoRARequest(name, number, str(folder))] = make_adapter(tiny, folder, seed=number, **settings)
    return models


@pytest.fixture(scope="session")
def loras(adapted):
    return list(adapted)
