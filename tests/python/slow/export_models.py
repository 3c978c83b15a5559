"""Tiny models for the tests of export. As a script, it trains them on two ranks that get killed."""

import os
import signal
import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

import waypost

TOKENS = torch.arange(12).reshape(2, 6)
SIZES = {
    "vocab_size": 21,
    "hidden_size": 8,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=21, n_layer=1, n_head=2, n_embd=8, n_positions=8, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def llama(**sizes):
    config = transformers.LlamaConfig(**SIZES | sizes, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def mixtral():
    config = transformers.MixtralConfig(**SIZES, num_local_experts=3)
    return transformers.MixtralForCausalLM(config)


def lora(base, **options):
    options = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(base, peft.LoraConfig(r=2, **options))


def take_step(model):
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.zero_grad()


def _train_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    runs = []
    for name, make in {"experts": mixtral, "tied": llama, "adapter": lambda: lora(llama())}.items():
        torch.manual_seed(0)
        model, reference = make(), make()
        wrapped = torch.nn.parallel.DistributedDataParallel(model) if name == "adapter" else model
        if wrapped is model:
            fully_shard(model.model.layers[0])
            fully_shard(model)
        runs.append(waypost.Run(folder / name, {"model": wrapped}, every_steps=1))
        take_step(wrapped)
        runs[-1].advance()
        runs[-1].wait()
        whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        reference.load_state_dict(whole)
        reference.save_pretrained(folder / f"{name}-{rank}")
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = []
    for number in range(2):
        ranks.append(os.fork() or _train_rank(number, Path(sys.argv[1])))
    sys.exit(any(os.waitpid(each, 0)[1] != signal.SIGKILL for each in ranks))
