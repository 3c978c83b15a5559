"""Waypost and its peers behind one interface, each with its best settings for this state."""

import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from workload import Workload, files_in, on_descriptors

import waypost

warnings.filterwarnings("ignore", "torch.distributed is disabled")


class Saver:
    name: str
    family = "PyTorch"

    def __init__(self, work: Workload, folder: Path) -> None:
        self.work, self.folder = work, folder
        self.path = folder / "checkpoint"
        folder.mkdir()

    def save(self) -> None:
        """Returns when training may go on."""
        raise NotImplementedError

    def finish(self) -> None:
        """Returns when the save is durable."""
        on_descriptors([*files_in(self.folder), self.folder], os.fsync)

    def restore(self) -> None:
        """Fills the live tensors."""
        raise NotImplementedError

    def fill(self, loaded: dict[str, Any]) -> None:
        for name, tensor in self.work.tensors().items():
            tensor.copy_(torch.as_tensor(loaded[name]))

    def discard(self) -> None:
        """The sync keeps the next measurement from paying for this deletion."""
        for path in self.folder.glob("[!.]*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        os.sync()

    def close(self) -> None:
        pass


class Waypost(Saver):
    name = "Waypost"
    family = "Waypost"
    overlap = False

    def __init__(self, work: Workload, folder: Path) -> None:
        super().__init__(work, folder)
        self.run = waypost.Run(folder, work.state, every_steps=1, overlap=self.overlap)

    def save(self) -> None:
        self.run.advance()

    def finish(self) -> None:
        self.run.wait()

    def restore(self) -> None:
        """A resume in a run of its own, since the open one holds the lock."""
        resumed = self.folder / "resumed"
        resumed.mkdir(exist_ok=True)
        for checkpoint in self.folder.glob("*-step-*"):
            checkpoint.rename(resumed / checkpoint.name)
        waypost.Run(resumed, self.work.state, background=False).close()

    def close(self) -> None:
        self.run.__exit__(SystemExit, None, None)


class WaypostOverlap(Waypost):
    name = "Waypost, `overlap=True`"
    overlap = True


class TorchSave(Saver):
    name = "`torch.save`"

    def __init__(self, work: Workload, folder: Path) -> None:
        super().__init__(work, folder)
        torch.serialization.set_crc32_options(False)

    def save(self) -> None:
        torch.save(self.work.tensors(), self.path)

    def restore(self) -> None:
        self.fill(torch.load(self.path, mmap=True))


class Safetensors(Saver):
    name = "safetensors"

    def save(self) -> None:
        safetensors.torch.save_file(self.work.tensors(), self.path)

    def restore(self) -> None:
        self.fill(safetensors.torch.load_file(self.path))


class Dcp(Saver):
    name = "DCP, blocking"

    def writer(self) -> Any:
        return dcp.FileSystemWriter(self.path, thread_count=len(os.sched_getaffinity(0)))

    def save(self) -> None:
        dcp.save(self.work.tensors(), storage_writer=self.writer(), no_dist=True)

    def restore(self) -> None:
        dcp.load(self.work.tensors(), checkpoint_id=self.path, no_dist=True)


class DcpAsync(Dcp):
    name = "DCP, async with a reused stager"

    def __init__(self, work: Workload, folder: Path) -> None:
        super().__init__(work, folder)
        self.stager = DefaultStager(StagingOptions(False, False, False, False))
        self.tensors = work.tensors()  # the stager's cache is keyed by these

    def save(self) -> None:
        self.future: Any = dcp.async_save(
            self.tensors, storage_writer=self.writer(), async_stager=self.stager, no_dist=True
        )

    def finish(self) -> None:
        self.future.result()
        super().finish()

    def close(self) -> None:
        self.stager.close()


class TorchCheckpointing(Saver):
    name = "`torch_checkpointing`"

    def __init__(self, work: Workload, folder: Path) -> None:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.checkpoint_writer import CheckpointWriterConfig
        from torch_checkpointing.config import AsyncCheckpointSaverConfig
        from torch_checkpointing.staging import CheckpointStagerConfig
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(work, folder)
        staging = CheckpointStagerConfig(use_async_staging=False)
        writer = CheckpointWriterConfig(barrier_config=None, write_to_temp_dir=False)
        storage = LocalFileSystemStorageConfig(use_direct_io=False)  # direct writes fail on ext4
        saving = AsyncCheckpointSaverConfig(staging_config=staging, writer_config=writer)
        saving.process_config.subprocess_init_timeout_secs = 300
        self.manager = CheckpointManager.Config(save=saving, storage_config=storage).build()
        self.tensors = work.tensors()

    def save(self) -> None:
        self.future: Any = self.manager.save(str(self.path), {"state": self.tensors})

    def finish(self) -> None:
        self.future.result()
        super().finish()

    def restore(self) -> None:
        self.manager.load(str(self.path), into={"state": self.tensors})

    def close(self) -> None:
        self.manager.close()


class Orbax(Saver):
    name = "Orbax, async"
    family = "JAX"

    def __init__(self, work: Workload, folder: Path) -> None:
        import orbax.checkpoint as ocp

        super().__init__(work, folder)
        self.checkpointer = ocp.AsyncCheckpointer(
            ocp.PyTreeCheckpointHandler(use_compression=False)
        )

    def save(self) -> None:
        self.checkpointer.save(self.path, {n: t.numpy() for n, t in self.work.tensors().items()})

    def finish(self) -> None:
        self.checkpointer.wait_until_finished()
        super().finish()

    def restore(self) -> None:
        self.fill(self.checkpointer.restore(self.path))

    def close(self) -> None:
        self.checkpointer.close()


def make_savers(work: Workload, folder: Path, only: list[str] | None) -> list[Saver]:
    """Each has made one save, so that its buffers and helper processes are ready."""
    kinds = [
        Waypost,
        WaypostOverlap,
        TorchSave,
        Safetensors,
        Dcp,
        DcpAsync,
        TorchCheckpointing,
        Orbax,
    ]
    chosen = [kind for kind in kinds if not only or any(word in kind.name for word in only)]
    savers = [kind(work, folder / kind.__name__) for kind in chosen]
    for saver in savers:
        saver.save()
        saver.finish()
        saver.discard()
    return savers
