/* waypost._native.Run, and the callbacks through which the library reaches Python. */
#ifndef WP_PYTHON_RUN_H
#define WP_PYTHON_RUN_H

#include "ext.h"

typedef struct run_object {
    PyObject ob_base;
    wp_run *run;
    /* Once the run is closed. */
    int64_t step;
    bool has_proof;
    wp_proof proof;

    bool records; /* in a journal */
    bool busy;
    unsigned long thread;      /* the one that last called the run */
    unsigned long hook_thread; /* the thread inside on_commit, or 0 */
    wp_py_call call;
    wp_py_holds holds; /* the tensors of the last capture */
    PyObject *state;   /* a waypost._state.State */
    PyObject *group;   /* has all_gather, vote_start and vote_finish, or is None */
    PyObject *on_commit;
    PyObject *clock;
    PyObject *hook_exception; /* from the writer's thread, until that save is collected */
    int world_size;
} run_object;

typedef wp_status (*run_call)(run_object *self, const void *argument, wp_error *error);

/* Calls with the GIL released. Gives the number of the signal that stopped the run, or 0. */
PyObject *wp_py_run_call(PyObject *object, run_call function, const void *argument);

/* journal.c */
PyObject *wp_py_run_advance(PyObject *object, PyObject *values);
PyObject *wp_py_run_record_late(PyObject *object, PyObject *arguments);
PyObject *wp_py_run_flush_journal(PyObject *object, PyObject *unused);
PyObject *wp_py_run_note_change(PyObject *object, PyObject *arguments);
PyObject *wp_py_run_proof(PyObject *object, PyObject *unused);
PyObject *wp_py_history(PyObject *module, PyObject *arguments);

void wp_py_connect(run_object *self, wp_run_options *options, wp_state *state, wp_group *group);

#endif
