"""GPT-2's published weights: loaded under other names, and converted for transformers."""

import shutil
import subprocess

import pytest
import torch
from torch import nn

import waypost

pytestmark = pytest.mark.slow

TOKENS = torch.tensor([[464, 3139, 286, 4881, 318, 6342, 13]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(768), nn.LayerNorm(768)
        self.attention = nn.ModuleDict({"qkv": nn.Linear(768, 2304), "out": nn.Linear(768, 768)})
        self.ffn = nn.ModuleDict({"up": nn.Linear(768, 3072), "down": nn.Linear(3072, 768)})

    def forward(self, x):
        q, k, v = (
            self.attention.qkv(self.norm1(x)).unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        )
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention.out(mixed.transpose(1, 2).flatten(2))
        return x + self.ffn.down(nn.functional.gelu(self.ffn.up(self.norm2(x)), approximate="tanh"))


class Gpt(nn.Module):
    """Shares no name with the published model, and has plain linear layers."""

    def __init__(self):
        super().__init__()
        with torch.device("meta"):
            self.tokens, self.positions = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
            self.blocks = nn.Sequential(*(Block() for _ in range(12)))
            self.norm, self.logits = nn.LayerNorm(768), nn.Linear(768, 50257, bias=False)
        self.to_empty(device="cpu")
        self.logits.weight = self.tokens.weight

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.logits(self.norm(self.blocks(x)))


@pytest.fixture(scope="module")
def published():
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors"]
    return snapshot_download("openai-community/gpt2", allow_patterns=files)


@torch.no_grad()
def logits_in_transformers(folder):
    from transformers import GPT2LMHeadModel

    model, info = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    return model(TOKENS).logits


@pytest.fixture(scope="module")
def expected(published):
    return logits_in_transformers(published)


@torch.no_grad()
def test_the_proposed_rules_give_the_same_logits(published, expected):
    model = Gpt()
    with pytest.raises(waypost.MismatchError) as caught:
        waypost.load_into(model, published, skip="h.*.attn.bias")
    assert "square matrices" in str(caught.value)
    options = eval(f"dict({caught.value.report.proposal})", {"waypost": waypost})
    options["rename"]["h.*.attn.c_proj.weight"] = waypost.Rule(transpose=True)

    report = waypost.load_into(model, published, **options)

    assert len(report.loaded) == len(model.state_dict())
    torch.testing.assert_close(model(TOKENS), expected, rtol=0, atol=1e-3)


def test_converted_shards_load_in_transformers(published, expected, tmp_path):
    out = tmp_path / "gpt2"
    rules = ["--skip", "h.*.attn.bias", "--rename", "*=transformer.*", "--shard-size", "200MB"]
    subprocess.run(["waypost", "convert", published, out, *rules], check=True)
    shutil.copy(f"{published}/config.json", out)

    assert len(list(out.glob("*.safetensors"))) == 3
    assert torch.equal(logits_in_transformers(out), expected)
    shutil.rmtree(out)
