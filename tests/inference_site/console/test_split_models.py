"""A model that is split over GPUs, in the console."""

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from inference_site.registry.models import Replica
from inference_site.registry.nodes import Memory, Node
from inference_site.registry.placements import Placement
from tests.inference_site.console.conftest import opened

GIB = 2**30


def test_its_share_is_shown_on_each_of_its_gpus(admin_client, model):
    gpus = [Memory(f"GPU {n}", 80 * GIB, 80 * GIB, f"GPU-{n}", 80 * GIB) for n in range(3)]
    Node.objects.create(name="a", cores=1, heard_at=timezone.now(), memories=[Memory("RAM", GIB, GIB), *gpus])
    placed = Placement.objects.create(model=model, node="a", number=0, gpu="GPU-0,GPU-2", share_bytes=70 * GIB)
    Replica.begin(model, "a", placement=placed)
    nodes = admin_client.get("/admin/nodes/").text.replace("\xa0", " ")
    assert nodes.count("Split over 2 GPUs") == nodes.count("10.0 GB of 80.0 GB left") == 2
    page = f"/admin/registry/servedmodel/{model.pk}/change/"
    assert "of each of GPU-0, GPU-2" in admin_client.get(page).text
    assert opened(admin_client, page)["tensor_parallel_size"] == ["1"]


def test_an_empty_size_is_one_rank_and_changes_no_version(model):
    version, model.tensor_parallel_size = model.version, None
    assert model.engine_config().tensor_parallel_size == 1 and model.version == version
    model.tensor_parallel_size = 17
    with pytest.raises(ValidationError, match="tensor_parallel_size"):
        model.full_clean()
