import torch

from engine.checkpoints.random_weights import RandomWeights
from engine.kernels.reference import ReferenceKernels
from engine.models.layers.device_source import DeviceSource
from engine.models.layers.loader import Loader


def test_a_16_bit_model_keeps_every_bit_of_the_parameters_that_its_kernels_take_in_float32():
    cpu = torch.device("cpu")
    weights = RandomWeights({"A_log": (48,)}, torch.float32, cpu)
    load = Loader(DeviceSource(weights, ReferenceKernels(cpu, torch.bfloat16), torch.bfloat16))
    assert torch.equal(load.floats("A_log", 48), weights.floats("A_log"))
    assert load.tensor("A_log", 48).dtype == torch.bfloat16
