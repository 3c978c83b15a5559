"""Loading code that only passes the state on costs no second copy of the weights."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
    offload_wrapper,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost
from exactness import bits


def sharded(layer):
    fully_shard(layer, mesh=init_device_mesh("cpu", (1,)))
    with torch.no_grad():
        layer(torch.ones(1, 8))
    return layer


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def assert_resumes_in_place(folder, make):
    saved, live = make(), make()
    with waypost.Run(folder, {"model": saved}) as run:
        run.save()
    given, load = [], nn.Module.load_state_dict

    def note(module, state_dict, *options, **named):
        given.extend(state_dict.values())
        return load(module, state_dict, *options, **named)

    def local(tensors):
        return [each.to_local() if hasattr(each, "to_local") else each for each in tensors]

    with mock.patch.object(nn.Module, "load_state_dict", note):
        waypost.Run(folder, {"model": live}).close()
    own = local(live.state_dict().values())
    assert {each.data_ptr() for each in local(given)} == {each.data_ptr() for each in own}
    assert bits(own) == bits(local(saved.state_dict().values()))


@pytest.mark.parametrize(
    "wrap",
    [
        checkpoint_wrapper,
        offload_wrapper,
        sharded,
        lambda layer: sharded(checkpoint_wrapper(layer)),
        nn.utils.parametrizations.weight_norm,
        nn.utils.spectral_norm,
    ],
)
def test_torchs_own_hooks_get_the_live_tensors(tmp_path, one_rank, wrap):
    assert_resumes_in_place(tmp_path, lambda: nn.Sequential(wrap(nn.Linear(8, 8))))


def test_a_users_hook_below_a_wrapper_still_sees_the_old_weights(tmp_path):
    saved, layer, seen = nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2), []
    before = bits(layer.weight)
    layer.register_load_state_dict_pre_hook(lambda module, *_: seen.append(bits(module.weight)))
    with waypost.Run(tmp_path, {"model": saved}) as run:
        run.save()
    waypost.Run(tmp_path, {"model": nn.Sequential(checkpoint_wrapper(layer))}).close()
    assert seen == [before]
    assert bits(layer.weight) == bits(saved[0].weight)


def test_a_mismatch_below_a_wrapper_is_refused_before_anything_changes(tmp_path):
    with waypost.Run(tmp_path, {"model": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))}) as run:
        run.save()
    live = nn.Sequential(*(checkpoint_wrapper(nn.Linear(2, 2)) for _ in range(2)))
    before = bits(live.state_dict())
    with pytest.raises(waypost.MismatchError, match=r"1\.weight"):
        waypost.Run(tmp_path, {"model": live})
    assert bits(live.state_dict()) == before


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_hook_still_converts_the_names_of_an_older_release(tmp_path):
    old = nn.utils.weight_norm(nn.Linear(2, 2))
    torch.save({"model": old.state_dict()}, tmp_path / "old.pt")
    new = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    waypost.Run(tmp_path / "run", {"model": new}, start_from=tmp_path / "old.pt").close()
    assert bits(new.weight.detach()) == bits(old.weight.detach())
