"""Tensors that C cannot address. Strided CPU tensors take the same path as a GPU's."""

import os
from functools import partial

import pytest
import torch
from torch import nn

import waypost
from exactness import assert_resumes_exactly, bits, run_script, train

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("background", [True, False])
def test_tensors_larger_than_the_transfer_window_move_both_ways(tmp_path, device, background):
    def make(fill):
        state = {"odd": fill(3, device=device).half(), "scalar": fill((), device=device)}
        return state | {"large": fill(1201, 7, 1103, device=device).permute(2, 0, 1)}

    saved, live = make(torch.randn), make(torch.zeros)
    address = live["large"].data_ptr()
    with waypost.Run(tmp_path, saved, background=background) as run:
        saved["large"].mul_(2)
        expected = bits(saved)
        run.save()
        saved["large"].zero_()
    waypost.Run(tmp_path, live).close()
    assert bits(live) == expected
    assert live["large"].data_ptr() == address


@pytest.mark.parametrize("device", DEVICES)
def test_training_with_dropout_resumes_on_the_device(tmp_path, device):
    def make():
        model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.Linear(16, 2)).to(device)
        model[0].weight.data = model[0].weight.data.T.contiguous().T
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    def step(state, number):
        state["optimizer"].zero_grad()
        state["model"](torch.randn(4, 16, device=device)).square().mean().backward()
        state["optimizer"].step()

    optimizer = assert_resumes_exactly(tmp_path, make, step, every_steps=2)["optimizer"]
    for parameter, slots in optimizer.state.items():
        assert slots["exp_avg"].device == parameter.device
        assert slots["exp_avg"].stride() == parameter.stride()


@pytest.mark.parametrize("device", DEVICES)
def test_an_lstm_with_dropout_resumes_as_the_uninterrupted_run(tmp_path, device):
    def make():
        model = nn.LSTM(8, 8, num_layers=2, dropout=0.5).to(device)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}

    def step(state, number):
        state["optimizer"].zero_grad()
        state["model"](torch.randn(5, 4, 8, device=device))[0].square().mean().backward()
        state["optimizer"].step()

    expected = bits(train(make, step, 6, tmp_path / "whole"))
    train(make, step, 3, tmp_path / "cut")
    assert bits(train(make, step, 6, tmp_path / "cut", seed=99)) == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fused", [True, False])
def test_an_optimizer_steps_after_its_script_turned_fused_on_or_off(tmp_path, device, fused):
    def make(fused):
        model = nn.Linear(4, 4).to(device)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=fused)}

    def step(state, number):
        state["model"](torch.ones(4, device=device)).sum().backward()
        state["optimizer"].step()

    train(partial(make, not fused), step, 2, tmp_path)
    for slots in train(partial(make, fused), step, 4, tmp_path)["optimizer"].state.values():
        assert (slots["step"].item(), slots["step"].device.type) == (4, device if fused else "cpu")


@pytest.mark.gpu
@needs_gpu
def test_a_checkpoint_from_a_gpu_resumes_on_a_machine_with_none(tmp_path):
    state = {"weight": torch.arange(5.0, device="cuda"), "rng": torch.Generator("cuda")}
    with waypost.Run(tmp_path, state) as run:
        run.save()
    result = run_script(
        """
        import torch
        state = {"weight": torch.zeros(5)}
        waypost.Run(sys.argv[1], state, optional="rng").close()
        print(state["weight"].sum().item(), waypost.load(sys.argv[1])["weight"].device)
        """,
        tmp_path,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    assert result.stdout == "10.0 cpu\n", result.stderr
