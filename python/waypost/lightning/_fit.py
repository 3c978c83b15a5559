"""One ``Trainer.fit``: where it is saved, and how it gets back to that very place."""

import ctypes
import signal
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .._driver import Driver, get_generators, set_generators
from .._errors import UnsupportedError, WaypostWarning
from .._inexact import Inexact
from .._options import PathLike, names
from .._reruns import Job
from .._run import Run
from ..data._split import split_marks
from . import _searched, _settings, _state
from ._internals import BuiltinCallbacks, Loops
from ._loaders import Loaders
from ._packages import flatten, package_of
from ._recipe import extras_of
from ._state import Slot

Method = Callable[..., Any]

# The signal module knows only the handlers that were written in Python.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class Fit:
    """Tells the run of a step just before the next batch is fetched, or the next epoch begins.

    Only then is the step complete, with its validation, its hooks and its plateau schedulers.
    """

    def __init__(self, saver: Any, loops: Loops, options: Mapping[str, Any]) -> None:
        self.saver, self.trainer, self.loops = saver, loops.trainer, loops
        inexact = self.inexact = Inexact(options.get("inexact"))
        _settings.refuse_unresumable(self.loops, inexact)
        self.options, self.every_epochs = _settings.with_trainers_own(self.trainer, options)
        self.loaders = Loaders(self.loops, inexact)
        self.builtins = BuiltinCallbacks(self.loops)
        self.datasets = _searched.Datasets()
        self.run: Run
        self.mid_epoch = self.accumulating = self.scored = self.save_due = self.closed = False
        # The trainer's step when the run last counted one.
        self.counted = 0
        self.metrics: dict[str, Any] = {}
        self.loss: Any = None
        # The settings of optimizers that the hooks for the start of training change.
        self.set_at_start: set[str] = set()
        # What is still to be put back once Lightning has reached the place of the save.
        self.resuming: dict[str, Any] | None = None

    def open(self, directory: PathLike) -> Run:
        trainer = self.trainer
        self.loaders.making.note_first_values()
        self.data, progress = Slot(self.loaders.positions), Slot(self._progress)
        state = {
            "model": trainer.strategy.model,
            "optimizers": list(trainer.optimizers),
            "schedulers": [each.scheduler for each in trainer.lr_scheduler_configs],
            "data": self.data,
            "trainer": progress,
        }
        self.listed = {name: list(state[name]) for name in ("optimizers", "schedulers")}
        searched = _searched.entries(self.saver, trainer, self.datasets)
        # A checkpoint of the first release has none of these.
        optional = names("optional", self.options.get("optional"))
        self.options["optional"] = [*optional, *_searched.NAMES]
        if only := names("keep_only", self.options.get("keep_only")):
            self.options["keep_only"] = [*only, "trainer"]  # hooks need it to load the weights
        split = split_marks(trainer.datamodule)
        self.driver = Driver(state | searched, directory=directory, **self.options)
        self.driver.export_with(extras_of(trainer))
        self.loaders.follows_hooks |= split != split_marks(trainer.datamodule)
        self.run = self.driver.run
        self.resuming, self.generators = progress.saved, get_generators()
        return self.run

    def take_over(self) -> None:
        wrappers: dict[str, Method] = {
            "take signals": self._take_signals,
            "read file": self._read_file,
            "apply file": self._apply_file,
            "fit": self._fit,
            "begin fit": self._begin_fit,
            "begin epoch": self._begin_epoch,
            "reset batches": self._unless_resuming,
            "sanity check": self._unless_resuming,
            "batch": self._batch,
            "validate": self._validate,
            "end epoch": self._end_epoch,
            "end fit": self._end_fit,
        }
        for place, wrapper in wrappers.items():
            self.loops.wrap(place, partial(self._unless_tuning, wrapper))
        if self.resuming:
            self.mid_epoch = self.resuming["mid_epoch"]
            self.set_at_start = set(self.resuming.get("set_at_start", ()))
            _state.load(self.loops, self.resuming["checkpoint"])
            self.trainer.should_stop = self.resuming["stopped_early"]

    def _unless_tuning(self, wrapper: Method, method: Method, *args: Any) -> Any:
        """The finders of a rate and a batch size run the same loops, with no callbacks."""
        return wrapper(method, *args) if self.saver in self.trainer.callbacks else method(*args)

    def _unless_resuming(self, method: Method) -> None:
        if not self.resuming:
            method()

    def _uses_file(self, path: Any) -> bool:
        """Lightning would put a file's optimizers and counters beside the run's weights."""
        if path and (self.run.restored or self.options.get("start_from")):
            warnings.warn(
                f"{path} is not used: the fit goes on from step {self.run.step} of "
                f"{self.run.directory}. To start from that file, use an empty folder.",
                WaypostWarning,
                stacklevel=1,
            )
            return False
        return bool(path)

    def _read_file(self, method: Method, path: Any) -> None:
        """Most strategies have read it before the run opens."""
        if self._uses_file(path):
            method(path)

    def _apply_file(self, method: Method) -> None:
        self.loops.unwrap("read file", "apply file")  # a finder has files of its own
        if self._uses_file(self.loops.file):
            method()
        else:
            self.loops.end_restart()

    def _take_signals(self, method: Method) -> None:
        """Lightning's own handler would stop with nothing saved."""
        handler = _get_handler(signal.SIGTERM)
        method()
        if handler and self.options.get("signals", True):
            _set_handler(signal.SIGTERM, handler)

    def _progress(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "checkpoint": _state.dump(self.loops),
            "mid_epoch": self.mid_epoch,
            "loaders": self.loaders.state_dict(),
            "metrics": dict(trainer.callback_metrics),
            "logged": dict(trainer.logged_metrics),
            "averages": self.loops.averages(),
            "set_at_start": sorted(self.set_at_start),
            "tickets": self.builtins.tickets(),
            # Any other stop is taken to be for this process only.
            "stopped_early": trainer.should_stop and self.builtins.have_stopped_early(),
        }

    def _fit(self, method: Method) -> None:
        trainer, loops = self.trainer, self.loops
        self.counted = trainer.global_step
        if not self.resuming:
            method()
            return
        # The first release noted nothing of the loaders.
        ranks = self.run.restored.world_size if self.run.restored else 1
        distributed = ranks > 1 and (loops.adds_samplers or trainer.world_size == 1)
        first = {"distributed": distributed, "geometry": [ranks]}
        saved = self.resuming.get("loaders", first)
        self.loaders.remake(saved, self.data.saved or [], self.mid_epoch)
        if not loops.done:
            method()
            return
        self.driver.tell_finished(Job(self._job_parts), trainer.global_step)
        # What followed the last save may have changed the model, as weight averaging does.
        loops.call("begin fit")
        self._resume(self.resuming)
        self.resuming = None
        if self.mid_epoch:
            self.closed = True
            loops.call("end epoch")
        loops.call("end fit")

    def _job_parts(self) -> dict[str, Any]:
        given = [feed.given for feed in self.loaders.feeds]
        return {
            "data": [[getattr(x, name, None) for name in ("dataset", "sampler")] for x in given],
            "optimizer settings": [each.defaults for each in self.trainer.optimizers],
            "hyperparameters": self.trainer.lightning_module.hparams,
        }

    def _begin_fit(self, method: Method) -> None:
        """Hooks for the start of training run again in a resume, and may undo part of it."""
        trainer, self.job = self.trainer, Job(self._job_parts)
        groups = [group for each in trainer.optimizers for group in each.param_groups]
        before = [dict(group) for group in groups]
        method()
        for group, values in zip(groups, before, strict=True):
            if not self.resuming:
                self.set_at_start |= {key for key in values if group[key] is not values[key]}
            else:  # what only this script's hooks set is an edit, and stays
                group.update({key: values[key] for key in self.set_at_start & values.keys()})
        if _searched.has_start_hooks(trainer):
            self.driver.restore_again("model")
        if not self.loaders.reloads:
            self.datasets.fill("train", [feed.given for feed in self.loaders.feeds])
            self.datasets.fill("val", flatten(trainer, trainer.val_dataloaders))
        self.driver.search_late()

    def _resume(self, saved: Mapping[str, Any]) -> None:
        trainer, module = self.trainer, self.trainer.lightning_module
        self.builtins.resume(self.mid_epoch, saved.get("tickets", []))
        trainer.callback_metrics.update(saved["metrics"])
        trainer.logged_metrics.update(saved.get("logged", {}))
        self.metrics = dict(trainer.callback_metrics)
        self.loops.set_averages(saved.get("averages", {}))
        for name, gradient in saved.get("gradients", {}).items():  # as the first release saved them
            parameter = module.get_parameter(name)
            parameter.grad = gradient.to(parameter.device)
        self.loaders.held = False
        self._check_resumed(saved)
        set_generators(self.generators)

    def _check_resumed(self, saved: Mapping[str, Any]) -> None:
        now = self.trainer.global_step, self.trainer.current_epoch
        then = saved["checkpoint"]["global_step"], saved["checkpoint"]["epoch"]
        if now != then:
            self._disagree(f"it is at step {now[0]} in epoch {now[1]}, not {then[0]} in {then[1]}")

    def _disagree(self, how: str) -> None:
        raise UnsupportedError(
            f"Lightning {package_of(self.trainer).__version__} is not where the run is: {how}. No "
            "resume from here would be exact. Let no hook change the trainer's counters or take "
            "batches from a Waypost training loader. If none does, use Lightning 2.4 to 2.6."
        )

    def _count_step(self) -> None:
        step = self.trainer.global_step
        if step < self.counted:
            self._disagree(f"it has gone back from step {self.counted} to {step}")
        if how := self.loaders.disagreement():
            self._disagree(how)
        if step == self.counted:
            return
        _settings.refuse_replaced(self.trainer, self.listed, self.inexact)
        self.counted, self.accumulating = step, False
        before, self.metrics = self.metrics, dict(self.trainer.callback_metrics)
        # Lightning keeps every metric's last value, but an old score is not these weights'.
        new = {name: value for name, value in self.metrics.items() if value is not before.get(name)}
        ranked = any(rule.metric in new for rule in self.options["keep_best"])
        due = self.save_due or (self.scored and ranked)
        self.scored = self.save_due = False
        self.driver.settle(new, stepped=True, must_save=due, loss=self.loss)

    def _begin_epoch(self, method: Method) -> None:
        if self.resuming:
            self._resume(self.resuming)
            if self.mid_epoch:
                return
            self.resuming = None
        self._count_step()
        method()
        self.mid_epoch = True

    def _batch(self, method: Method, fetcher: Any) -> None:
        if self.resuming:
            self._check_resumed(self.resuming)
            self.resuming = None
            set_generators(self.generators)
        self._count_step()
        method(fetcher)
        self.accumulating = self.trainer.global_step == self.counted

    def _validate(self, method: Method) -> Any:
        trainer = self.trainer
        before = dict(trainer.callback_metrics)
        results = method()
        if self.accumulating:  # the weights will have changed by the next save
            now = trainer.callback_metrics
            self.metrics |= {name: now[name] for name in now if now[name] is not before.get(name)}
        elif not trainer.sanity_checking:
            self.scored = True
        return results

    def _end_epoch(self, method: Method) -> None:
        if self.loops.stops_in_mid_epoch:
            # Lightning ends this epoch, but a longer run would not: save before it does.
            self._close()
        method()
        self.mid_epoch, self.scored = False, True
        self.save_due = any(self.trainer.current_epoch % n == 0 for n in self.every_epochs)

    def _end_fit(self, method: Method) -> None:
        self._close()
        method()

    def _close(self) -> None:
        if not self.closed:
            self.closed = True
            self._count_step()
        self.run.close()
        self.job.note_end(self.run)
