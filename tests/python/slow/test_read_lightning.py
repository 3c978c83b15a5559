"""A checkpoint that Lightning's trainer wrote."""

import lightning
import pytest
import torch

import waypost
from read_checks import described, stored

pytestmark = pytest.mark.slow


class Regression(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint_reads_as_torch_loads_it(tmp_path):
    trainer = lightning.Trainer(
        max_steps=2, accelerator="cpu", default_root_dir=tmp_path, logger=False
    )
    trainer.fit(Regression(0.25), torch.utils.data.DataLoader(torch.rand(4, 2)))
    path = tmp_path / "last.ckpt"
    trainer.save_checkpoint(path)
    expected, loaded, tensors = torch.load(path), waypost.load(path), stored(path)
    assert list(loaded) == list(expected)
    for name in ("global_step", "loops", "hyper_parameters", "callbacks"):
        assert loaded[name] == expected[name]
    assert tensors["state_dict/net.weight"] == described(expected["state_dict"]["net.weight"])
    moment = expected["optimizer_states"][0]["state"][1]["exp_avg"]
    assert tensors["optimizer_states/0/state/1/exp_avg"] == described(moment)
