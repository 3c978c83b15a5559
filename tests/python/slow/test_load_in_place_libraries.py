"""Nor does the loading code of other libraries."""

import peft
import pytest
import transformers
from lightning import Fabric
from torch import nn

from test_load_in_place import assert_resumes_in_place


def adapted():
    model = nn.Sequential(nn.MultiheadAttention(8, 2))
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))


def under_fabric():
    return Fabric(accelerator="cpu", devices=1).setup(nn.Linear(8, 8))


def mamba():
    config = transformers.MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1)
    return transformers.MambaModel(config)


@pytest.mark.parametrize("make", [adapted, under_fabric, mamba])
def test_their_hooks_get_the_live_tensors(tmp_path, make):
    assert_resumes_in_place(tmp_path, make)
