"""Under a trainer, a checkpoint that is cut down still gives its model."""

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import waypost
from command_support import command
from waypost.lightning import WaypostCheckpoint
from waypost.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("ignore")


class Worsening(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
        self.weights = []

    def training_step(self, x):
        return self.net(x).square().mean()

    def validation_step(self, x):
        self.log("val_loss", float(len(self.weights)))

    def on_validation_end(self):
        self.weights.append(self.net.weight.tolist())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_lightning_validates_and_exports_a_best_one_that_was_cut_down(tmp_path):
    saver = WaypostCheckpoint(tmp_path / "a", keep_last=2, keep_best="val_loss", keep_only="model")
    settings = dict(devices=1, logger=False, num_sanity_val_steps=0, default_root_dir=tmp_path)
    trainer, model = pl.Trainer(max_epochs=3, callbacks=[saver], **settings), Worsening()
    points = DataLoader(torch.ones(4, 4), batch_size=4)
    trainer.fit(model, points, points)
    first = model.weights[0]
    assert saver.run.best.trimmed and "optimizers" not in waypost.load(saver.run.best)
    trainer.validate(dataloaders=points, ckpt_path="best")
    assert model.net.weight.tolist() == first
    command("export", tmp_path / "a", tmp_path / "best.ckpt", "--best")
    assert Worsening.load_from_checkpoint(tmp_path / "best.ckpt").net.weight.tolist() == first


def test_a_follower_scores_a_trainers_checkpoints_and_the_best_is_exported(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8))
    arguments = transformers.TrainingArguments(tmp_path, max_steps=4, save_steps=1, use_cpu=True)
    rows = [{"input_ids": [i, i + 1], "labels": [i, i + 1]} for i in range(32)]
    options = dict(keep_last=2, keep_best="error", keep_only=["model"])
    follower = waypost.follow(tmp_path / "waypost", timeout=0)
    Trainer(model=model, args=arguments, train_dataset=rows, waypost=options).train()
    weights = {}
    for each in follower:
        weights[each.step] = waypost.load(each)["model"]["transformer.wte.weight"]
        waypost.annotate(each, error=abs(each.step - 2))
    kept = {each.step: each.trimmed for each in waypost.checkpoints(tmp_path / "waypost")}
    assert kept == {2: True, 3: False, 4: False}
    command("export", tmp_path, tmp_path / "best", "--best")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "best")
    assert torch.equal(exported.transformer.wte.weight, weights[2])
