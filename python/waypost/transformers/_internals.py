"""Every private name of transformers that Waypost uses. Tested with 5.0, 5.6, 5.20 and 5.27.

The methods are replaced on the trainer object, and only while it trains. So it makes no difference
which of them a subclass overrides, or where in its bases the mixin stands.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

from ._loader import with_new_workers

if TYPE_CHECKING:
    from ._training import Training

STATE_FILE = "trainer_state.json"

# What the search leaves out of a trainer: the Trainer's bookkeeping, and what other entries hold.
NOT_SEARCHED = (
    "*_dataset",
    "_eval_dataloaders",
    "_globalstep_last_logged",
    "_initial_*",
    "_memory_tracker",
    "_mixed_mesh_grads",
    "_run_options",
    "_signature_columns",
    "_total_loss_scalar",
    "_tr_loss",
    "args",
    "control",
    "current_flos",
    "current_gradient_accumulation_steps",
    "data_collator",
    "is_in_train",
    "lr_scheduler",
    "model",
    "model_wrapped",
    "optimizer",
    "push_in_progress",
    "state",
)


@contextmanager
def replaced(owner: Any, **wrappers: Callable[..., Any]) -> Iterator[None]:
    """Each wrapper gets the function that it replaces, and then the caller's arguments."""
    own = {name: vars(owner)[name] for name in wrappers if name in vars(owner)}
    vars(owner).update({name: partial(f, getattr(owner, name)) for name, f in wrappers.items()})
    try:
        yield
    finally:
        for name in wrappers:
            del vars(owner)[name]
        vars(owner).update(own)


def _skip(*_: Any, **named: Any) -> None:
    pass


@contextmanager
def around_training_loop(trainer: Any, begin: Callable[[], "Training"]) -> Iterator[None]:
    """Gives each attempt at training its ``Training``. ``auto_find_batch_size`` makes several."""

    def loop(base: Any, batch_size: int, **named: Any) -> Any:
        with begin() as training, _hooks(trainer, training) as folder:
            return base(batch_size, **named | {"resume_from_checkpoint": folder})

    with replaced(trainer, _inner_training_loop=loop):
        yield


@contextmanager
def _hooks(trainer: Any, training: "Training") -> Iterator[str]:
    """The Trainer takes its place in the epoch loop only from a checkpoint folder of its own."""

    def open_run(*_: Any) -> None:
        args = trainer.args
        intervals = {
            name: getattr(args, name) for name in ("logging_steps", "eval_steps", "save_steps")
        }
        transformers.TrainerState(
            global_step=training.open(), train_batch_size=args.train_batch_size, **intervals
        ).save_to_json(Path(folder, STATE_FILE))

    def prepare_first(base: Any, max_steps: int, *args: Any) -> Any:
        # FSDP can be restored only once it is wrapped, and only then is the place known.
        prepared = trainer._prepare_for_training(max_steps, training.data.loader, folder)
        stack.enter_context(replaced(trainer, _prepare_for_training=lambda *_: prepared))
        return base(max_steps, *args)

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="waypost-"))
        methods = replaced(
            trainer,
            get_train_dataloader=training.get_train_dataloader,
            get_eval_dataloader=with_new_workers,
            set_initial_training_values=training.set_initial_training_values,
            get_batch_samples=training.get_batch_samples,
            training_step=training.saves.training_step,
            _maybe_log_save_evaluate=training.log_save_evaluate,
            _evaluate=training.evaluate,
            _save_checkpoint=training.saves.save_checkpoint,
            _load_best_model=training.saves.load_best_model,
            _load_optimizer_and_scheduler=open_run,
            _load_from_checkpoint=_skip,
            _load_rng_state=_skip,
            _load_callback_state=_skip,
        )
        stack.enter_context(methods)
        if hasattr(trainer, "_init_training_state"):  # 5.0 has one long method, in the right order
            stack.enter_context(replaced(trainer, _init_training_state=prepare_first))
        events = replaced(
            trainer.callback_handler,
            on_train_begin=training.begin_training,
            on_substep_end=training.end_substep,
            on_save=training.saves.put_off,
        )
        stack.enter_context(events)
        # The loader is in its place already. In older releases, no method decides how to skip.
        stack.enter_context(replaced(transformers.trainer, skip_first_batches=training.data.skip))
        yield folder


def load_own_checkpoint(trainer: Any, path: str) -> None:
    """Reads a ``checkpoint-N`` with the trainer's own code, which a subclass may have added to."""
    for name in ("from_checkpoint", "optimizer_and_scheduler", "scaler", "rng_state"):
        getattr(type(trainer), f"_load_{name}")(trainer, path)


def unlogged_loss(trainer: Any) -> dict[str, Any] | None:
    """The sum that the next logged loss is a mean of. In 5.0 it is a local variable."""
    if not hasattr(trainer, "_tr_loss"):
        return None
    return {"sum": trainer._tr_loss.item(), "since": trainer._globalstep_last_logged}


def resume_counters(trainer: Any, loss: Mapping[str, Any] | None) -> None:
    """Corrects what the Trainer worked out from the step that it was handed."""
    state = trainer.state
    trainer._initial_global_step = trainer._globalstep_last_logged = state.global_step
    trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen
    if loss and hasattr(trainer, "_tr_loss"):
        trainer._tr_loss.fill_(loss["sum"])
        trainer._initial_global_step = trainer._globalstep_last_logged = loss["since"]
