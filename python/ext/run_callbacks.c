/* Each callback is entered without the GIL. */
#include "run.h"

/* Ends a callback whose Python call gave `result`. */
static wp_status leave(run_object *self, PyGILState_STATE gil, PyObject *result, wp_error *error) {
    wp_status status = PyErr_Occurred() ? wp_py_catch(&self->call.exception, error) : WP_OK;
    Py_XDECREF(result);
    PyGILState_Release(gil);
    return status;
}

static wp_status capture(void *context, wp_node **tree, wp_error *error) {
    run_object *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *encoded = PyObject_CallMethod(self->state, "capture", NULL);
    if (encoded) {
        (void)wp_py_to_node(encoded, &self->holds, tree);
    }
    return leave(self, gil, encoded, error);
}

static wp_status release(void *context, wp_error *error) {
    run_object *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    wp_py_holds_release(&self->holds);
    return leave(self, gil, PyObject_CallMethod(self->state, "release", NULL), error);
}

static wp_status restore(void *context, wp_reader *reader, wp_error *error) {
    run_object *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *object = wp_py_reader_new(reader, true);
    PyObject *resuming = wp_run_restored(self->run) ? Py_True : Py_False;
    PyObject *result =
        object ? PyObject_CallMethod(self->state, "restore", "OO", object, resuming) : NULL;
    if (object) {
        wp_py_reader_close(object);
        Py_DECREF(object);
    }
    return leave(self, gil, result, error);
}

static wp_status restore_other(void *context, const char *path, int64_t *step, wp_error *error) {
    run_object *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result =
        PyObject_CallMethod(self->state, "restore_other", "N", PyUnicode_DecodeFSDefault(path));
    *step = result ? PyLong_AsLongLong(result) : 0;
    return leave(self, gil, result, error);
}

static void pin(void *context, void *area, size_t size_bytes, bool pinned) {
    run_object *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    leave(self, gil,
          PyObject_CallMethod(self->state, "pin", "NnN", PyLong_FromVoidPtr(area),
                              (Py_ssize_t)size_bytes, PyBool_FromLong(pinned)),
          NULL);
}

static wp_status before_save(void *context, wp_run *run, wp_error *error) {
    run_object *self = context;
    wp_status status = WP_OK;
    wp_metric *metrics = NULL;
    size_t count = 0;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *pairs = PyObject_CallMethod(self->state, "metrics", NULL);
    if (pairs && wp_py_metrics(pairs, &metrics, &count) == 0) {
        for (size_t i = 0; status == WP_OK && i < count; i++) {
            status = wp_run_metric(run, metrics[i].name, metrics[i].value, error);
        }
    }
    PyMem_Free(metrics);
    return status == WP_OK ? leave(self, gil, pairs, error)
                           : (leave(self, gil, pairs, NULL), status);
}

static wp_status on_commit(void *context, const wp_checkpoint *checkpoint, wp_error *error) {
    run_object *self = context;
    wp_status status = WP_OK;
    PyGILState_STATE gil = PyGILState_Ensure();
    self->hook_thread = PyThread_get_thread_ident();
    PyObject *result = PyObject_CallFunction(self->on_commit, "(N)", wp_py_checkpoint(checkpoint));
    self->hook_thread = 0;
    if (!result) {
        status = wp_py_catch(&self->hook_exception, error);
    }
    Py_XDECREF(result);
    PyGILState_Release(gil);
    return status;
}

static void on_message(void *context, wp_level level, const char *message) {
    run_object *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    leave(self, gil,
          PyObject_CallMethod(self->state, "message", "iN", (int)level, wp_py_text(message)), NULL);
}

static bool is_inexact(void *context, const char *name) {
    run_object *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = PyObject_CallMethod(self->state, "is_inexact", "(N)", wp_py_text(name));
    bool answer = result == Py_True;
    leave(self, gil, result, NULL);
    return answer;
}

static int64_t clock_ns(void *context) {
    run_object *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = PyObject_CallNoArgs(self->clock);
    double seconds = result ? PyFloat_AsDouble(result) : 0;
    leave(self, gil, result, NULL);
    return seconds > -9e9 && seconds < 9e9 ? (int64_t)(seconds * 1e9) : 0;
}

static wp_status all_gather(void *context, const void *mine, void *all, size_t size_bytes,
                            wp_error *error) {
    run_object *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result =
        PyObject_CallMethod(self->group, "all_gather", "y#", mine, (Py_ssize_t)size_bytes);
    size_t total = size_bytes * (size_t)self->world_size;
    if (result && (size_t)PyBytes_Size(result) == total) {
        memcpy(all, PyBytes_AsString(result), total);
    } else if (result) {
        PyErr_SetString(PyExc_ValueError, "all_gather must return every rank's bytes.");
    }
    return leave(self, gil, result, error);
}

static wp_status vote_start(void *context, int32_t vote, wp_error *error) {
    run_object *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    return leave(self, gil, PyObject_CallMethod(self->group, "vote_start", "i", vote), error);
}

static wp_status vote_finish(void *context, int32_t *highest, wp_error *error) {
    run_object *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = PyObject_CallMethod(self->group, "vote_finish", NULL);
    *highest = result ? (int32_t)PyLong_AsLong(result) : 0;
    return leave(self, gil, result, error);
}

void wp_py_connect(run_object *self, wp_run_options *options, wp_state *state, wp_group *group) {
    *state = (wp_state){sizeof *state, self, capture, restore, release, pin, restore_other};
    group->struct_size = sizeof *group;
    group->context = self;
    group->all_gather = all_gather;
    group->vote_start = vote_start;
    group->vote_finish = vote_finish;
    options->state = state;
    options->group = self->group == Py_None ? NULL : group;
    options->context = self;
    options->before_save = before_save;
    options->on_commit = self->on_commit == Py_None ? NULL : on_commit;
    options->on_message = on_message;
    options->is_inexact = is_inexact;
    options->clock_ns = self->clock == Py_None ? NULL : clock_ns;
}
