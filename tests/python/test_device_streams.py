"""The order of a GPU's copies and of all that needs them: on a simulated one, and on a real one."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

import waypost
from exactness import steps
from simulated_gpu import Gpus
from test_devices import needs_gpu
from waypost.torch._fingerprint import fingerprint

MIB = 1 << 20
WINDOWS = 17 * MIB + 3  # in elements of four bytes: two full windows, and some of a third
REAL = pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])


@pytest.fixture(params=["simulated", REAL])
def gpu(request):
    with Gpus() if request.param == "simulated" else contextlib.nullcontext():
        yield


@pytest.fixture
def fast(monkeypatch):
    monkeypatch.setenv("WAYPOST_FAST_GPU", "1")


def keep_busy():
    """Makes what follows late on a real GPU too."""
    torch.cuda._sleep(200_000_000)


def numbers(count, device="cuda"):
    return torch.arange(count, dtype=torch.int32, device=device)


def saving(folder, **options):
    state = {"odd": torch.ones(3, dtype=torch.int8, device="cuda"), "large": numbers(WINDOWS)}
    with waypost.Run(folder, state, **options) as run:
        keep_busy()
        state["large"].add_(5)
        run.save()
        state["large"].zero_()
    assert torch.equal(waypost.load(folder)["large"], numbers(WINDOWS, "cpu") + 5)


def saving_unstaged(folder):
    saving(folder, background=False)


def restoring(folder):
    waypost.save(folder / "saved", {"large": numbers(WINDOWS, "cpu")})
    state = {"large": torch.ones(WINDOWS, dtype=torch.int32, device="cuda")}
    keep_busy()
    state["large"].zero_()
    waypost.load_into(state, folder / "saved")
    assert torch.equal(state["large"].cpu(), numbers(WINDOWS, "cpu"))


class Counting(torch.optim.Optimizer):
    """Each step adds one to every parameter and to its moment."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["moment"] = torch.zeros(parameter.shape, device="cuda")

    def step(self):
        for parameter, slots in self.state.items():
            parameter.data.add_(1)  # which no version counter sees
            slots["moment"].data.add_(1)


def counting_state(frozen=0):
    model = nn.Module()
    model.weight = nn.Parameter(torch.zeros(MIB, device="cuda"))
    optimizer = Counting([model.weight])
    if frozen:
        model.base = nn.Parameter(torch.randn(frozen, device="cuda"), requires_grad=False)
    return {"model": model, "optimizer": optimizer}


def overlapping(folder, buffers=0):
    state = counting_state()
    for number in range(buffers):
        state["model"].register_buffer(f"seen{number}", torch.zeros(4, device="cuda"))
    with waypost.Run(folder, state, every_steps=1, overlap=True) as run:
        for _ in range(3):
            for buffer in state["model"].buffers():
                buffer.add_(1)
            keep_busy()
            state["optimizer"].step()
            if run.step == 1:  # the device catches up, as when a loss is printed
                torch.cuda.current_stream().synchronize()
            run.advance()
    assert steps(folder) == [1, 2, 3]
    for checkpoint in waypost.checkpoints(folder):
        saved = waypost.load(checkpoint)
        for tensor in (*saved["model"].values(), saved["optimizer"]["state"]["weight"]["moment"]):
            assert tensor.unique().tolist() == [checkpoint.step]


def with_buffers(folder):
    overlapping(folder, buffers=2)


@pytest.mark.parametrize("setting", ["0", "1"])
@pytest.mark.parametrize("job", [saving, saving_unstaged, restoring, overlapping, with_buffers])
def test_late_copies_are_waited_for(tmp_path, monkeypatch, gpu, job, setting):
    monkeypatch.setenv("WAYPOST_FAST_GPU", setting)
    job(tmp_path)


@pytest.mark.parametrize(
    ("job", "setting", "wait"),
    [
        (saving, "0", "Stream.synchronize"),
        *(
            (job, "1", wait)
            for job in (saving_unstaged, restoring, overlapping)
            for wait in ("Event.synchronize", "Stream.wait_stream")
        ),
    ],
)
def test_dropping_any_wait_gives_wrong_bytes(tmp_path, monkeypatch, job, setting, wait):
    monkeypatch.setenv("WAYPOST_FAST_GPU", setting)
    with Gpus(dropped=wait), pytest.raises(AssertionError):
        job(tmp_path)


def test_dropping_the_wait_in_the_optimizers_step_gives_wrong_bytes(tmp_path, fast):
    unhooked = mock.patch("waypost.torch._overlap.register_optimizer_step_pre_hook")
    with Gpus(), unhooked, pytest.raises(AssertionError):
        overlapping(tmp_path)


@pytest.mark.parametrize(("setting", "copies"), [("0", 0), ("1", 2)])
def test_only_the_fast_path_leaves_copies_under_way(tmp_path, monkeypatch, setting, copies):
    monkeypatch.setenv("WAYPOST_FAST_GPU", setting)
    with Gpus() as gpus:
        with waypost.Run(tmp_path, counting_state(), overlap=True) as run:
            run.save()
            assert gpus.copies_under_way == copies
            run.fence()
            assert gpus.copies_under_way == 0
        assert not gpus.pinned


@pytest.mark.parametrize(("job", "direction"), [(saving_unstaged, "out"), (restoring, "in")])
def test_windows_are_pinned_while_they_are_used(tmp_path, fast, job, direction):
    with Gpus() as gpus:
        job(tmp_path)
        assert gpus.moved[direction, True] >= 4 * WINDOWS
        assert not gpus.pinned


def test_a_change_before_the_fence_fails_that_save(tmp_path, gpu, fast):
    state = counting_state()
    with waypost.Run(tmp_path, state, overlap=True) as run:
        run.save()
        with torch.no_grad():
            state["model"].weight.add_(1)
        with pytest.raises(waypost.UsageError, match="model/weight was changed"):
            run.wait()
    assert steps(tmp_path) == []


@pytest.mark.parametrize("options", [{"overlap": True}, {"background": False}])
def test_a_copy_that_fails_leaves_none_under_way_and_costs_only_its_save(tmp_path, fast, options):
    with Gpus() as gpus:
        state = counting_state()
        with waypost.Run(tmp_path, state, **options) as run:
            fetch = waypost.torch._tensors.TensorMover.fetch

            def fail_late(mover, *box):
                fetch(mover, *box)
                if mover.tensor.data_ptr() == state["model"].weight.data_ptr():
                    raise RuntimeError("The device fell off the bus.")

            failing = mock.patch("waypost.torch._tensors.TensorMover.fetch", fail_late)
            with failing, pytest.raises(RuntimeError, match="fell off"):
                run.save()
            assert gpus.copies_under_way == 0
            run.advance()
    assert steps(tmp_path) == [1]


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"background": False}])
def test_a_frozen_base_stays_on_the_device(tmp_path, fast, options):
    with Gpus() as gpus:
        state = counting_state(frozen=6 * MIB)
        with waypost.Run(tmp_path, state, every_steps=1, **options) as run:
            for _ in range(3):
                gpus.moved.clear()
                state["optimizer"].step()
                run.advance()
                run.wait()
            assert gpus.moved["out", True] + gpus.moved["out", False] < 20 * MIB
        base = state["model"].base.detach().cpu()
    assert waypost.checkpoints(tmp_path)[-1].new_bytes < 9 * MIB
    assert torch.equal(waypost.load(tmp_path)["model"]["base"], base)


def test_a_frozen_base_that_changes_unseen_is_saved(tmp_path, gpu, fast):
    state, expected = counting_state(frozen=MIB), []
    with waypost.Run(tmp_path, state, every_steps=1) as run:
        for factor in (1, 1, -1, 1, -1):
            state["model"].base.data[-2:].mul_(factor)
            run.advance()
            expected.append(state["model"].base.detach().cpu())
    for checkpoint, base in zip(waypost.checkpoints(tmp_path), expected, strict=True):
        assert torch.equal(waypost.load(checkpoint)["model"]["base"], base)


@pytest.mark.parametrize("device", ["cpu", REAL])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
@pytest.mark.parametrize("count", [3 * 65536 * 4, 300_001])
def test_a_fingerprint_sees_what_a_sum_would_miss(device, dtype, count):
    values = (torch.arange(count, device=device) % 101 + 1).to(dtype)
    row = 65536 * 4 // values.itemsize
    found = [fingerprint(values)]
    for pair in ([0, 1], [1, 3], [5, 5 + row], [7, count - 1], [count - 3, count - 1]):
        swapped, flipped = values.clone(), values.clone()
        swapped[pair] = values[pair[::-1]]
        flipped[pair] = -values[pair]
        found += [fingerprint(swapped), fingerprint(flipped)]
    found.append(fingerprint(values.roll(row)))
    assert len(set(found)) == len(found)
    assert fingerprint(values.clone()) == found[0]


@pytest.mark.parametrize("device", ["cpu", REAL])
def test_a_fingerprint_tells_layouts_apart_and_passes_over_gaps(device):
    square = numbers(16, device).view(4, 4)
    assert fingerprint(square.T) not in (None, fingerprint(square))
    assert fingerprint(square[:, :2]) is None
    assert fingerprint(square.to(torch.int8).view(-1)[1:5]) != fingerprint(square[0, 0])
