"""Objects of other libraries, used as their docs use them, come back whole."""

import peft
import pytest
import torch
import torchmetrics
import transformers
from accelerate import Accelerator
from lightning.fabric import Fabric
from torch import nn

from exactness import bits, train
from resuming import assert_comes_back, descend, with_adam


def weights(state):
    return bits(dict(state["model"].named_parameters()))


def scheduled(lr=0.01):
    state = {"model": nn.Linear(4, 1)}
    state["optimizer"] = torch.optim.AdamW(state["model"].parameters(), lr)
    return state | {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(state["optimizer"], 9)}


def accelerated(lr=0.01):
    state = scheduled(lr)
    return dict(zip(state, Accelerator(cpu=True).prepare(*state.values()), strict=True))


def with_fabric(lr=0.01):
    state, fabric = scheduled(lr), Fabric(accelerator="cpu", devices=1)
    state["model"], state["optimizer"] = fabric.setup(state["model"], state["optimizer"])
    return state


@pytest.mark.parametrize("make", [accelerated, with_fabric])
def test_a_wrapped_optimizer_is_restored_where_it_steps_and_takes_a_new_rate(tmp_path, make):
    assert_comes_back(tmp_path, make, descend, look=weights)
    edited, expected = (train(lambda: make(0.5), descend, 6, each) for each in (tmp_path, None))
    assert edited["optimizer"].param_groups[0]["lr"] == expected["optimizer"].param_groups[0]["lr"]


def test_metrics_come_back_listed_or_inside_a_model(tmp_path):
    def make():
        model = nn.Linear(4, 3)
        model.seen = torchmetrics.CatMetric()
        scores = [
            torchmetrics.Accuracy("multiclass", num_classes=3),
            torchmetrics.AUROC("multiclass", num_classes=3),
            torchmetrics.Recall("multiclass", num_classes=3),
        ]
        return with_adam(
            model, scores=torchmetrics.MetricCollection(scores), mean=torchmetrics.MeanMetric()
        )

    def step(state, number):
        descend(state)
        if number == 4:
            state["mean"].reset(), state["model"].seen.reset()
        logits = state["model"](torch.randn(6, 4)).detach()
        state["scores"].update(logits, torch.arange(6) % 3)
        state["mean"](logits), state["model"].seen.update(logits[0])

    def look(state):
        return bits(
            [each.compute() for each in (state["scores"], state["mean"], state["model"].seen)]
        )

    assert_comes_back(tmp_path, make, step, look=look)


def test_moments_in_a_tensor_subclass_come_back_as_they_were(tmp_path):
    from torchao.optim import AdamW4bit, AdamW8bit

    for cls in (AdamW8bit, AdamW4bit):

        def make(cls=cls):
            model = nn.Linear(64, 64, bias=False)
            return {"model": model, "optimizer": cls(model.parameters())}

        with torch.compiler.set_stance("force_eager"):
            state = assert_comes_back(
                tmp_path / cls.__name__, make, lambda s, _: descend(s, width=64), look=weights
            )
        assert type(state["optimizer"].state[state["model"].weight]["exp_avg"]) is not torch.Tensor


def test_quantized_weights_come_back_as_they_were(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def make():
        model = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 1))
        quantize_(model[0], Int8WeightOnlyConfig())
        return {"model": model, "optimizer": torch.optim.Adam(model[1].parameters())}

    assert_comes_back(tmp_path, make, descend, look=lambda s: bits(s["model"](torch.ones(4))))


@pytest.mark.parametrize("width", ["load_in_4bit", "load_in_8bit"])
def test_lora_on_a_quantized_model_resumes(tmp_path, width):
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=16, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")

    def make():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "base",
            quantization_config=transformers.BitsAndBytesConfig(**{width: True}),
            device_map={"": "cpu"},
        )
        lora = peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=0.1)
        return with_adam(peft.get_peft_model(model, lora))

    def step(state, number):
        state["model"].train()
        tokens = torch.randint(16, (2, 5))
        state["model"](tokens, labels=tokens, output_hidden_states=True).loss.backward()
        state["optimizer"].step(), state["optimizer"].zero_grad()

    assert_comes_back(tmp_path / "run", make, step, stops=(2, 4), until=6, look=weights)
