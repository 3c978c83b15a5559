/* The functions that need no handle. */
#include "ext.h"

PyObject *wp_py_checkpoint(const wp_checkpoint *about) {
    if (!about) {
        return Py_NewRef(Py_None);
    }
    PyObject *metrics = PyDict_New();
    for (size_t i = 0; metrics && i < about->metric_count; i++) {
        PyObject *value = PyFloat_FromDouble(about->metrics[i].value);
        if (!value || PyDict_SetItemString(metrics, about->metrics[i].name, value) < 0) {
            Py_CLEAR(metrics);
        }
        Py_XDECREF(value);
    }
    return PyObject_CallMethod(
        wp_py_classes[WP_PY_CHECKPOINT], "_from_native", "LNLNKiKKNNNNNN", (long long)about->step,
        wp_py_text(about->path), (long long)about->time_ns, metrics,
        (unsigned long long)about->commit, about->world_size, (unsigned long long)about->size_bytes,
        (unsigned long long)about->new_bytes, PyBool_FromLong(about->pinned),
        about->damage ? wp_py_text(about->damage) : Py_NewRef(Py_None), wp_py_text(about->reason),
        PyBool_FromLong(about->poisoned), PyBool_FromLong(about->abandoned),
        PyBool_FromLong(about->trimmed_to != NULL));
}

int wp_py_metrics(PyObject *pairs, wp_metric **out, size_t *count) {
    *out = wp_py_allocate_for(pairs, sizeof **out, count);
    for (size_t i = 0; *out && i < *count; i++) {
        if (!PyArg_ParseTuple(PyList_GetItem(pairs, (Py_ssize_t)i), "sd", &(*out)[i].name,
                              &(*out)[i].value)) {
            return -1;
        }
    }
    return *out ? 0 : -1;
}

static int read_best(PyObject *rule, wp_best *out) {
    int highest = 0;
    int parsed = PyArg_ParseTuple(rule, "snp", &out->metric, &out->count, &highest);
    out->highest = highest;
    return parsed ? 0 : -1;
}

int wp_py_keep(PyObject *rules, wp_keep *out) {
    PyObject *list = NULL;
    PyObject *entries = NULL;
    *out = (wp_keep){.struct_size = sizeof *out};
    if (!PyArg_ParseTuple(rules, "nLLOO", &out->last, &out->every_ns, &out->every_steps, &list,
                          &entries)) {
        return -1;
    }
    const char **only = wp_py_allocate_for(entries, sizeof *only, &out->only_count);
    out->only = only;
    for (size_t i = 0; i < out->only_count; i++) {
        if (!PyArg_Parse(PyList_GetItem(entries, (Py_ssize_t)i), "s", &only[i])) {
            return -1;
        }
    }
    wp_best *best = only ? wp_py_allocate_for(list, sizeof *best, &out->best_count) : NULL;
    out->best = best;
    for (size_t i = 0; best && i < out->best_count; i++) {
        if (read_best(PyList_GetItem(list, (Py_ssize_t)i), &best[i]) < 0) {
            return -1;
        }
    }
    return best ? 0 : -1;
}

static PyObject *save(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *path = NULL;
    PyObject *encoded = NULL;
    PyObject *pairs = NULL;
    PyObject *result = NULL;
    wp_py_call call = {.writing = true};
    wp_io io = wp_py_io(&call);
    wp_save_options options = {.struct_size = sizeof options, .io = &io};
    wp_py_holds holds = {0};
    wp_node *tree = NULL;
    wp_metric *metrics = NULL;
    if (!PyArg_ParseTuple(arguments, "O&OLO", PyUnicode_FSConverter, &path, &encoded, &options.step,
                          &pairs)) {
        return NULL;
    }
    if (wp_py_metrics(pairs, &metrics, &options.metric_count) == 0 &&
        wp_py_to_node(encoded, &holds, &tree) == 0) {
        wp_error error;
        const char *text = PyBytes_AsString(path);
        options.metrics = metrics;
        PyThreadState *thread = PyEval_SaveThread();
        wp_status status = wp_save(text, tree, &options, &error);
        PyEval_RestoreThread(thread);
        result = wp_py_finish(&call, status, &error);
    }
    wp_node_free(tree);
    wp_py_holds_release(&holds);
    PyMem_Free(metrics);
    Py_DECREF(path);
    return result;
}

static PyObject *to_list(const wp_listing *listing) {
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < wp_listing_count(listing); i++) {
        wp_py_append(&list, wp_py_checkpoint(wp_listing_get(listing, i)));
    }
    return list;
}

/* With a rule, gives the best checkpoint or None instead of the list. */
static PyObject *checkpoints(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *path = NULL;
    PyObject *rule = NULL;
    PyObject *result = NULL;
    wp_listing *listing = NULL;
    wp_best best;
    wp_error error;
    if (!PyArg_ParseTuple(arguments, "O&|O", PyUnicode_FSConverter, &path, &rule)) {
        return NULL;
    }
    const char *text = PyBytes_AsString(path);
    PyThreadState *thread = PyEval_SaveThread();
    wp_status status = wp_listing_open(text, NULL, &listing, &error);
    PyEval_RestoreThread(thread);
    if (status != WP_OK) {
        wp_py_raise(&error);
    } else if (!rule) {
        result = to_list(listing);
    } else if (read_best(rule, &best) == 0) {
        result = wp_py_checkpoint(wp_listing_best(listing, &best));
    }
    wp_listing_free(listing);
    Py_DECREF(path);
    return result;
}

/* The change is a list of metrics, or a bool for the pin. */
static PyObject *change_notes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *path = NULL;
    PyObject *change = NULL;
    PyObject *result = NULL;
    wp_metric *metrics = NULL;
    size_t count = 0;
    if (!PyArg_ParseTuple(arguments, "O&O", PyUnicode_FSConverter, &path, &change)) {
        return NULL;
    }
    if (PyBool_Check(change) || wp_py_metrics(change, &metrics, &count) == 0) {
        wp_error error;
        const char *text = PyBytes_AsString(path);
        PyThreadState *thread = PyEval_SaveThread();
        wp_status status = metrics ? wp_checkpoint_annotate(text, metrics, count, &error)
                                   : wp_checkpoint_pin(text, change == Py_True, &error);
        PyEval_RestoreThread(thread);
        result = wp_py_finish(&(wp_py_call){0}, status, &error);
    }
    PyMem_Free(metrics);
    Py_DECREF(path);
    return result;
}

static void keep_remark(void *context, wp_level level, const char *message) {
    wp_error *remarks = context;
    wp_error before = *remarks;
    if (level == WP_WARNING) {
        wp_error_set(remarks, WP_OK, "%s%s\n", before.message, message);
    }
}

/* Gives the warnings, a line for each. */
static PyObject *export_model(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *run = NULL;
    PyObject *path = NULL;
    int best = 0;
    wp_error error;
    wp_error remarks = {0};
    wp_py_call call = {0};
    wp_io io = wp_py_io(&call);
    wp_export_options options = {sizeof options, .io = &io, .context = &remarks,
                                 .on_message = keep_remark};
    if (!PyArg_ParseTuple(arguments, "O&O&LpzK", PyUnicode_FSConverter, &run, PyUnicode_FSConverter,
                          &path, &options.step, &best, &options.entry, &options.shard_bytes)) {
        return NULL;
    }
    options.has_step = options.step >= 0;
    options.best = best;
    const char *from = PyBytes_AsString(run);
    const char *to = PyBytes_AsString(path);
    PyThreadState *thread = PyEval_SaveThread();
    wp_status status = wp_export(from, to, &options, &error);
    PyEval_RestoreThread(thread);
    Py_DECREF(run);
    Py_DECREF(path);
    PyObject *none = wp_py_finish(&call, status, &error);
    Py_XDECREF(none);
    return none ? wp_py_text(remarks.message) : NULL;
}

static PyObject *parse_duration(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *text = NULL;
    int64_t duration_ns = 0;
    wp_error error;
    if (!PyArg_ParseTuple(arguments, "s", &text)) {
        return NULL;
    }
    return wp_duration_parse(text, &duration_ns, &error) == WP_OK ? PyLong_FromLongLong(duration_ns)
                                                                  : wp_py_raise(&error);
}

static PyObject *parse_size(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *text = NULL;
    uint64_t size_bytes = 0;
    wp_error error;
    if (!PyArg_ParseTuple(arguments, "s", &text)) {
        return NULL;
    }
    return wp_size_parse(text, &size_bytes, &error) == WP_OK
               ? PyLong_FromUnsignedLongLong(size_bytes)
               : wp_py_raise(&error);
}

static PyObject *is_dtype(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name = NULL;
    return PyArg_ParseTuple(arguments, "s", &name) ? PyBool_FromLong(wp_dtype_from_name(name) != 0)
                                                   : NULL;
}

static PyObject *signal_received(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyLong_FromLong(wp_signal_received());
}

static PyObject *exit_status(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyLong_FromLong(wp_exit_status());
}

static PyObject *signal_shield_for(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int owner = 0;
    if (!PyArg_ParseTuple(arguments, "i", &owner)) {
        return NULL;
    }
    wp_signal_shield_for(owner);
    return Py_NewRef(Py_None);
}

/* The library borrows the command, so it is never released. */
static PyObject *set_credential_chain(PyObject *Py_UNUSED(module), PyObject *argument) {
    PyObject *command = NULL;
    if (!PyUnicode_FSConverter(argument, &command)) {
        return NULL;
    }
    wp_credentials_set_chain(PyBytes_AsString(command));
    return Py_NewRef(Py_None);
}

static PyObject *metric_prefers_high(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name = NULL;
    return PyArg_ParseTuple(arguments, "s", &name) ? PyBool_FromLong(wp_metric_prefers_high(name))
                                                   : NULL;
}

int wp_py_add_functions(PyObject *module) {
    static PyMethodDef functions[] = {
        {"save", save, METH_VARARGS, NULL},
        {"checkpoints", checkpoints, METH_VARARGS, NULL},
        {"change_notes", change_notes, METH_VARARGS, NULL},
        {"export", export_model, METH_VARARGS, NULL},
        {"parse_duration", parse_duration, METH_VARARGS, NULL},
        {"parse_size", parse_size, METH_VARARGS, NULL},
        {"is_dtype", is_dtype, METH_VARARGS, NULL},
        {"signal_received", signal_received, METH_NOARGS, NULL},
        {"exit_status", exit_status, METH_NOARGS, NULL},
        {"signal_shield_for", signal_shield_for, METH_VARARGS, NULL},
        {"set_credential_chain", set_credential_chain, METH_O, NULL},
        {"metric_prefers_high", metric_prefers_high, METH_VARARGS, NULL},
        {0}};
    return PyModule_AddStringConstant(module, "version", wp_version()) < 0
               ? -1
               : PyModule_AddFunctions(module, functions);
}
