"""Streams and augmentation from other people's libraries, as their documentation uses them."""

import os
import random

import datasets
import numpy as np
import pytest
import torch
import webdataset as wds

import waypost
from loader_datasets import assert_resumes, record
from waypost.torch import DataLoader

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or the import asks the network
import albumentations

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(4):
        numbers = range(shard * 10, shard * 10 + 10)
        (folder / f"{shard}.jsonl").write_text("".join(f'{{"id": {n}}}\n' for n in numbers))
        with wds.TarWriter(str(folder / f"{shard}.tar")) as tar:
            for number in numbers:
                tar.write({"__key__": str(number), "cls": number})
    return folder


def ids(rows):
    return [row["id"] for row in rows]


def repeated(batch):
    return {"id": [number for number in batch["id"] for _ in range(number % 3)]}


def noisy(batch):
    return {"id": [number + 100 * random.randrange(99) for number in batch["id"]]}


def generated(shards):
    return ({"id": shard + random.random()} for shard in shards for _ in range(6))


def mixed(a, b, **options):
    return datasets.interleave_datasets([a, b], [0.8, 0.2], seed=0, **options)


FORMS = {
    "plain": lambda a, b: a,
    "shuffled": lambda a, b: a.shuffle(seed=0, buffer_size=6),
    "concatenated": lambda a, b: datasets.concatenate_datasets([a, b]),
    "alternating": lambda a, b: datasets.interleave_datasets([a, b]),
    "interleaved": lambda a, b: mixed(a, b),
    "oversampled": lambda a, b: mixed(a.take(5), b.take(3), stopping_strategy="all_exhausted"),
    "one source shuffled": lambda a, b: mixed(a, b.shuffle(seed=1, buffer_size=4)),
    "in batches": lambda a, b: a.map(repeated, batched=True, batch_size=7),
    "random in batches": lambda a, b: a.map(noisy, batched=True, batch_size=7),
    "one source in batches": lambda a, b: mixed(a, b.map(noisy, batched=True, batch_size=7)),
    "random, then shuffled": lambda a, b: a.map(noisy, batched=True, batch_size=1).shuffle(0),
    "generated": lambda a, b: datasets.IterableDataset.from_generator(
        generated, gen_kwargs={"shards": [0, 1, 2]}
    ).shuffle(0, buffer_size=3),
    "filtered": lambda a, b: a.filter(lambda row: row["id"] % 3).skip(1).with_format("torch"),
}


@pytest.fixture(scope="module")
def halves(folder):
    def half(shards):
        files = [str(folder / f"{shard}.jsonl") for shard in shards]
        return datasets.IterableDataset.from_json(files, cache_dir=str(folder / "cache"))

    return [half(shards)._resolve_features() for shards in ([0, 1], [2, 3])]


def loader_of(form, halves, **options):
    copies = [half.with_format(None) for half in halves]
    return DataLoader(FORMS[form](*copies), 3, collate_fn=ids, seed=0, **options)


@pytest.mark.parametrize("form", FORMS)
def test_a_datasets_stream_resumes_in_any_epoch(form, halves):
    count = len(record(loader_of(form, halves), 1))
    stops = [1, 2, count // 2, count - 2, count - 1, count, count + 3]
    assert_resumes(lambda: loader_of(form, halves), epochs=2, stops=stops)


@pytest.mark.parametrize("form", ["shuffled", "concatenated", "interleaved", "in batches"])
def test_a_datasets_stream_resumes_on_workers(form, halves):
    count = len(record(loader_of(form, halves), 1))
    assert_resumes(lambda: loader_of(form, halves, num_workers=2), epochs=2, stops=[count + 3])


@pytest.mark.parametrize("form", ["shuffled", "interleaved"])
def test_a_datasets_stream_keeps_its_own_order(form, halves):
    loader, own = loader_of(form, halves), FORMS[form](*halves)
    for epoch in range(2):
        own.set_epoch(epoch)
        assert [number for batch in loader for number in batch] == ids(own)


def test_only_a_state_that_leaves_rows_out_is_replayed(halves, caplog):
    assert_resumes(lambda: loader_of("plain", halves), epochs=1)
    assert "Replaying" not in caplog.text
    assert_resumes(lambda: loader_of("shuffled", halves), epochs=1, stops=[2])
    assert "Replaying 6 samples" in caplog.text


def test_a_shuffle_with_no_seed_is_refused_before_training(halves, tmp_path):
    def state(**options):
        return {"weights": torch.ones(1), "data": DataLoader(halves[0].shuffle(**options))}

    with pytest.raises(waypost.UsageError, match=r"data .*Pass seed=.*inexact=\['data'\]"):
        waypost.Run(tmp_path, state())
    waypost.Run(tmp_path, state(seed=0)).close()
    waypost.Run(tmp_path, state(), inexact=["data"]).close()


def web(folder, **options):
    return wds.WebDataset(f"{folder}/{{0..3}}.tar", **{"shardshuffle": False} | options)


PIPELINES = {
    "seeded from the clock": lambda folder: web(folder).shuffle(8),
    "detshuffle": lambda folder: web(folder).compose(wds.detshuffle(8, seed=1)),
    "shards": lambda folder: web(folder, shardshuffle=4, detshuffle=True, seed=1).shuffle(8),
    "resampled": lambda folder: web(folder, resampled=True).shuffle(8).with_epoch(20),
    "shards before workers": lambda folder: wds.DataPipeline(
        wds.SimpleShardList(f"{folder}/{{0..3}}.tar"),
        wds.shuffle(4),
        wds.split_by_worker,
        wds.tarfile_to_samples(),
    ),
}


def web_loader(pipeline, **options):
    pipeline = pipeline.compose(wds.decode(), wds.to_tuple("cls"))
    return DataLoader(pipeline, 5, seed=0, **options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_webdataset_resumes_and_has_another_order_in_each_epoch(name, workers, folder):
    def make():
        return web_loader(PIPELINES[name](folder), num_workers=workers)

    events = assert_resumes(make, epochs=2, stops=[2, 9, 12] if not workers else [12])
    batches = [event for event in events if isinstance(event, tuple)]
    first, second = ([x for at, _, (xs,) in batches if at == n for x in xs] for n in (0, 1))
    assert first != second
    assert name == "resampled" or sorted(first) == sorted(second) == list(range(40))


def test_a_resume_takes_over_the_seed_that_webdataset_drew(folder):
    def make(seed):
        random.seed(seed)
        return web_loader(web(folder, shardshuffle=4))

    assert record(make(1), 1) != record(make(2), 1)
    assert_resumes(lambda: make(1), remake=lambda: make(2), epochs=2, stops=[0, 3, 9])


def augmentation():
    return albumentations.Compose([albumentations.RandomCrop(2, 2), albumentations.VerticalFlip()])


PIPELINE = augmentation()
IMAGE = np.arange(64, dtype=np.float32).reshape(8, 8, 1)


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return PIPELINE(image=IMAGE)["image"].copy()


def test_albumentations_is_seeded_through_a_global_and_through_a_closure(folder):
    def make(**options):
        return DataLoader(Images(), 2, seed=0, **options)

    def stream():
        augment = augmentation()
        images = web(folder).map(lambda _: augment(image=IMAGE)["image"].copy())
        return DataLoader(images, 10, seed=0)

    events = assert_resumes(make, remake=lambda: make(num_workers=2), epochs=2, stops=[2])
    assert len({str(event[2]) for event in events if isinstance(event, tuple)}) == 6
    assert_resumes(stream, epochs=2, stops=[2, 7])


def test_another_split_of_a_table_is_refused_but_not_moved_files():
    def loader(seed, folder):
        rows = {"id": range(100), "path": [f"/{folder}/{n}.png" for n in range(100)]}
        split = datasets.Dataset.from_dict(rows).train_test_split(0.2, seed=seed)["train"]
        return DataLoader(split.map(lambda row: {"id": row["id"] + 1}), 4)

    saved = loader(0, "here").state_dict()
    loader(0, "there").load_state_dict(saved)
    with pytest.raises(waypost.MismatchError, match=r"dataset\['id'\] holds other rows"):
        loader(1, "here").load_state_dict(saved)
