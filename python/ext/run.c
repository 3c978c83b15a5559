#include "run.h"

static PyObject *run_type;

#define PLAIN_METHOD(name)                                                                         \
    static wp_status call_##name(run_object *self, const void *argument, wp_error *error) {        \
        (void)argument;                                                                            \
        return wp_run_##name(self->run, error);                                                    \
    }                                                                                              \
    static PyObject *run_##name(PyObject *self, PyObject *unused) {                                \
        (void)unused;                                                                              \
        return wp_py_run_call(self, call_##name, NULL);                                            \
    }

PLAIN_METHOD(resume)
PLAIN_METHOD(save)
PLAIN_METHOD(fence)
PLAIN_METHOD(wait)
PLAIN_METHOD(stop)

static wp_status call_metric(run_object *self, const void *argument, wp_error *error) {
    const wp_metric *metric = argument;
    return wp_run_metric(self->run, metric->name, metric->value, error);
}

static PyObject *run_metric(PyObject *self, PyObject *arguments) {
    wp_metric metric;
    return PyArg_ParseTuple(arguments, "sd", &metric.name, &metric.value)
               ? wp_py_run_call(self, call_metric, &metric)
               : NULL;
}

static PyObject *run_thread(PyObject *self, PyObject *unused) {
    (void)unused;
    return PyLong_FromUnsignedLong(((run_object *)self)->thread);
}

static wp_status call_roll_back(run_object *self, const void *rollback, wp_error *error) {
    return wp_run_roll_back(self->run, rollback, error);
}

/* The state leaves the kept entries alone, so C needs only words for them. */
static PyObject *run_roll_back(PyObject *self, PyObject *arguments) {
    const char *kept = NULL;
    int before = 0;
    wp_rollback rollback = {sizeof rollback, .keep = &kept};
    if (!PyArg_ParseTuple(arguments, "Lps", &rollback.step, &before, &kept)) {
        return NULL;
    }
    rollback.has_step = rollback.step >= 0;
    rollback.before = before;
    rollback.keep_count = *kept != '\0';
    return wp_py_run_call(self, call_roll_back, &rollback);
}

static wp_status call_gather(run_object *self, const void *path, wp_error *error) {
    return wp_run_gather(self->run, path, error);
}

static PyObject *run_gather(PyObject *self, PyObject *arguments) {
    const char *name = NULL;
    return PyArg_ParseTuple(arguments, "z", &name) ? wp_py_run_call(self, call_gather, name) : NULL;
}

/* The handle goes first, under the GIL, so that no other thread can look at a freed run. */
static wp_status call_close(run_object *self, const void *saving, wp_error *error) {
    PyGILState_STATE gil = PyGILState_Ensure();
    wp_run *run = self->run;
    self->step = wp_run_step(run);
    self->has_proof = wp_run_proof(run, &self->proof);
    self->run = NULL;
    PyGILState_Release(gil);
    return saving == Py_True ? wp_run_close(run, error) : wp_run_abandon(run, error);
}

static PyObject *run_close(PyObject *self, PyObject *saving) {
    return ((run_object *)self)->run ? wp_py_run_call(self, call_close, saving)
                                     : PyLong_FromLong(0);
}

static PyObject *run_closed(PyObject *self, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(!((run_object *)self)->run);
}

static PyObject *run_request_save(PyObject *self, PyObject *unused) {
    (void)unused;
    if (((run_object *)self)->run) {
        wp_run_request_save(((run_object *)self)->run);
    }
    return Py_NewRef(Py_None);
}

static PyObject *run_step(PyObject *object, PyObject *unused) {
    const run_object *self = (run_object *)object;
    (void)unused;
    return PyLong_FromLongLong(self->run ? wp_run_step(self->run) : self->step);
}

static PyObject *run_saved_step(PyObject *object, PyObject *unused) {
    const run_object *self = (run_object *)object;
    (void)unused;
    return PyLong_FromLongLong(self->run ? wp_run_saved_step(self->run) : -1);
}

static PyObject *run_id(PyObject *object, PyObject *unused) {
    const run_object *self = (run_object *)object;
    (void)unused;
    return PyUnicode_FromString(self->run ? wp_run_id(self->run) : "");
}

static PyObject *run_restored(PyObject *object, PyObject *unused) {
    const run_object *self = (run_object *)object;
    (void)unused;
    return wp_py_checkpoint(self->run ? wp_run_restored(self->run) : NULL);
}

/* waypost.Run closes its handle before letting go of it. One that is still open here belongs to an
 * interpreter that is shutting down, and its writer may still call back, so it is left whole. */
static void run_dealloc(PyObject *object) {
    run_object *self = (run_object *)object;
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (self->run) {
        return;
    }
    wp_py_holds_release(&self->holds);
    Py_XDECREF(self->state);
    Py_XDECREF(self->group);
    Py_XDECREF(self->on_commit);
    Py_XDECREF(self->clock);
    Py_XDECREF(self->hook_exception);
    Py_XDECREF(self->call.exception);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *open_run(PyObject *module, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {
        "directory", "state",        "group",      "on_commit",     "clock",       "keep",
        "resume",    "resume_step",  "start_from", "every_steps",   "every_ns",    "max_overhead",
        "signals",   "mirror",       "background", "link",          "max_staging", "threads",
        "rank",      "world_size",   "timeout_ns", "stop_after_ns", "journal",     "rounding",
        "shared",    "mirror_every", NULL};
    run_object *self = (run_object *)PyType_GenericAlloc((PyTypeObject *)run_type, 0);
    if (!self) {
        return NULL;
    }
    const char *directory = NULL;
    PyObject *objects[5];
    int flags[5];
    const unsigned char *signal_bytes = NULL;
    Py_ssize_t signal_count = 0;
    int signals[UCHAR_MAX + 1];
    Py_ssize_t ignored = 0;
    wp_run_options options = {.struct_size = sizeof options};
    wp_io io = wp_py_io(&self->call);
    wp_keep keep = {0};
    wp_state state;
    wp_group group = {0};
    wp_error error;
    PyObject *result = NULL;
    (void)module;
    if (PyArg_ParseTupleAndKeywords(
            arguments, keywords, "yOOOOOiLz#LLdy#z#ppKiiiLLpdp(LL)", names, &directory, &objects[0],
            &objects[1], &objects[2], &objects[3], &objects[4], &flags[0], &options.resume_step,
            &options.start_from, &ignored, &options.every_steps, &options.every_ns,
            &options.max_overhead, &signal_bytes, &signal_count, &options.mirror, &ignored,
            &flags[1], &flags[2], &options.staging_limit_bytes, &io.threads, &group.rank,
            &group.world_size, &group.timeout_ns, &options.stop_after_ns, &flags[3],
            &options.rounding, &flags[4], &options.mirror_every_commits,
            &options.mirror_every_ns) &&
        wp_py_keep(objects[4], &keep) == 0) {
        self->state = Py_NewRef(objects[0]);
        self->group = Py_NewRef(objects[1]);
        self->on_commit = Py_NewRef(objects[2]);
        self->clock = Py_NewRef(objects[3]);
        self->world_size = group.world_size;
        self->call.writing = true;
        options.resume = (wp_resume)flags[0];
        for (Py_ssize_t i = 0; i < signal_count && i <= UCHAR_MAX; i++) {
            signals[options.signal_count++] = signal_bytes[i];
        }
        options.signals = signals;
        options.handle_signals = signal_count > 0;
        options.blocking = !flags[1];
        options.never_link = !flags[2];
        options.no_journal = !flags[3];
        options.unshared = !flags[4];
        self->records = flags[3] && group.rank == 0;
        options.keep = &keep;
        options.io = &io;
        wp_py_connect(self, &options, &state, &group);
        PyThreadState *thread = PyEval_SaveThread();
        wp_status status = wp_run_open(directory, &options, &self->run, &error);
        if (self->call.exception) {
            (void)wp_run_abandon(self->run, NULL);
            self->run = NULL;
        }
        PyEval_RestoreThread(thread);
        result = wp_py_finish(&self->call, status, &error);
    }
    PyMem_Free((void *)keep.best);
    PyMem_Free((void *)keep.only);
    if (!result) {
        Py_CLEAR(self);
    }
    Py_XDECREF(result);
    return (PyObject *)self;
}

int wp_py_add_run(PyObject *module) {
    static PyMethodDef methods[] = {{"resume", run_resume, METH_NOARGS, NULL},
                                    {"advance", wp_py_run_advance, METH_O, NULL},
                                    {"save", run_save, METH_NOARGS, NULL},
                                    {"fence", run_fence, METH_NOARGS, NULL},
                                    {"wait", run_wait, METH_NOARGS, NULL},
                                    {"stop", run_stop, METH_NOARGS, NULL},
                                    {"metric", run_metric, METH_VARARGS, NULL},
                                    {"gather", run_gather, METH_VARARGS, NULL},
                                    {"thread", run_thread, METH_NOARGS, NULL},
                                    {"roll_back", run_roll_back, METH_VARARGS, NULL},
                                    {"record_late", wp_py_run_record_late, METH_VARARGS, NULL},
                                    {"flush_journal", wp_py_run_flush_journal, METH_NOARGS, NULL},
                                    {"note_change", wp_py_run_note_change, METH_VARARGS, NULL},
                                    {"proof", wp_py_run_proof, METH_NOARGS, NULL},
                                    {"id", run_id, METH_NOARGS, NULL},
                                    {"close", run_close, METH_O, NULL},
                                    {"closed", run_closed, METH_NOARGS, NULL},
                                    {"request_save", run_request_save, METH_NOARGS, NULL},
                                    {"step", run_step, METH_NOARGS, NULL},
                                    {"saved_step", run_saved_step, METH_NOARGS, NULL},
                                    {"restored", run_restored, METH_NOARGS, NULL},
                                    {0}};
    static PyMethodDef functions[] = {
        {"open_run", (PyCFunction)(void (*)(void))open_run, METH_VARARGS | METH_KEYWORDS, NULL},
        {"history", wp_py_history, METH_VARARGS, NULL},
        {0}};
    static PyType_Slot slots[] = {{Py_tp_dealloc, run_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"waypost._native.Run", sizeof(run_object), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    run_type = PyType_FromSpec(&spec);
    return !run_type || PyModule_AddObjectRef(module, "Run", run_type) < 0
               ? -1
               : PyModule_AddFunctions(module, functions);
}
