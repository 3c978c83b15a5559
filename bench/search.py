"""What the search for changed attributes adds to a save of GPT-2 small.

python bench/search.py
"""

import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import transformers

import waypost
from waypost import _collector
from waypost._encode import Encoder

ROUNDS = 200


def milliseconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.thread_time()
        with _collector.paused():
            action()
        times.append(time.thread_time() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    # The search never reads a tensor, so only GPT-2 small's objects matter and not its widths.
    config = transformers.GPT2Config(n_embd=12, vocab_size=64, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 100)
    state = dict(model=model, optimizer=optimizer, scheduler=scheduler)
    with tempfile.TemporaryDirectory() as folder, waypost.Run(folder, state) as run:
        tokens = torch.randint(64, (1, 8))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        scheduler.step()
        run.advance()
        plain = milliseconds(lambda: Encoder(state).encode(state))
        searched = milliseconds(run._state.capture)
    print(f"walk alone {plain:.2f} ms, with the search {searched:.2f} ms: +{searched - plain:.2f}")


if __name__ == "__main__":
    main()
