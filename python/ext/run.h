/* waypost._native.Run, and the callbacks through which the library reaches Python. */
#ifndef WP_PYTHON_RUN_H
#define WP_PYTHON_RUN_H

#include "ext.h"

typedef struct run_object {
    PyObject ob_base;
    wp_run *run;
    int64_t step; /* once the run is closed */
    bool busy;
    unsigned long thread;      /* the one that last called the run */
    unsigned long hook_thread; /* the thread inside on_commit, or 0 */
    wp_py_call call;
    wp_py_holds holds; /* the tensors of the last capture */
    PyObject *state;   /* has capture, restore, release, pin, metrics and message */
    PyObject *group;   /* has all_gather, vote_start and vote_finish, or is None */
    PyObject *on_commit;
    PyObject *clock;
    PyObject *hook_exception; /* from the writer's thread, until that save is collected */
    int world_size;
} run_object;

void wp_py_connect(run_object *self, wp_run_options *options, wp_state *state, wp_group *group);

#endif
