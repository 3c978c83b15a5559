/* What goes into a run's journal, and what comes out. Any thread may record late: it keeps the GIL
 * meanwhile, under which alone a run is closed. */
#include "run.h"

#include <stdlib.h>

enum { FEW = 16 };

/* The names are borrowed from a dict. */
typedef struct numbers {
    wp_metric *items;
    size_t count;
    wp_metric few[FEW];
} numbers;

static void numbers_free(numbers *list) {
    if (list->items != list->few) {
        PyMem_Free(list->items);
    }
}

/* Returns whether all the values are plain numbers. It passes over a bad name, which the next save
 * reports. Free `out` whatever the result. */
static bool take_numbers(PyObject *dict, numbers *out) {
    size_t size = (size_t)PyDict_Size(dict);
    PyObject *key = NULL;
    PyObject *value = NULL;
    out->count = 0;
    out->items = size <= FEW ? out->few : PyMem_Calloc(size, sizeof *out->items);
    for (Py_ssize_t at = 0; out->items && PyDict_Next(dict, &at, &key, &value);) {
        if (!PyFloat_Check(value) && !PyLong_Check(value)) {
            return false;
        }
        Py_ssize_t length = 0;
        wp_metric metric = {PyUnicode_AsUTF8AndSize(key, &length), PyFloat_AsDouble(value)};
        if (PyErr_Occurred()) {
            PyErr_Clear();
        } else if (length > 0 && strlen(metric.name) == (size_t)length) {
            out->items[out->count++] = metric;
        }
    }
    return true;
}

static wp_status call_advance(run_object *self, const void *record, wp_error *error) {
    return wp_run_advance_with(self->run, record, error);
}

/* `argument` may be NULL. */
static PyObject *ask_recorder(run_object *self, const char *method, PyObject *argument) {
    PyObject *recorder = PyObject_GetAttrString(self->state, "recorder");
    PyObject *result =
        recorder ? PyObject_CallMethod(recorder, method, argument ? "(O)" : NULL, argument) : NULL;
    Py_XDECREF(recorder);
    return result;
}

PyObject *wp_py_run_advance(PyObject *object, PyObject *values) {
    run_object *self = (run_object *)object;
    if (!self->run || self->busy || !self->records || !PyDict_Check(values)) {
        return wp_py_run_call(object, call_advance, NULL);
    }
    numbers metrics;
    numbers clues;
    PyObject *sorted = NULL;
    PyObject *fingerprint = NULL;
    PyObject *result = NULL;
    wp_step_record record = {.struct_size = sizeof record};
    clues.items = NULL;
    if (!take_numbers(values, &metrics) && (sorted = ask_recorder(self, "sort", values))) {
        numbers_free(&metrics);
        (void)take_numbers(PyTuple_GetItem(sorted, 0), &metrics);
        record.more_later = PyTuple_GetItem(sorted, 1) == Py_True;
    }
    if (!PyErr_Occurred() && self->run && wp_run_wants_fingerprint(self->run) &&
        (fingerprint = ask_recorder(self, "fingerprint", NULL))) {
        (void)take_numbers(fingerprint, &clues);
        record.fingerprint = clues.items;
        record.fingerprint_count = clues.count;
    }
    if (!PyErr_Occurred()) {
        record.metrics = metrics.items;
        record.metric_count = metrics.count;
        result = wp_py_run_call(object, call_advance, &record);
    }
    numbers_free(&metrics);
    numbers_free(&clues);
    Py_XDECREF(sorted);
    Py_XDECREF(fingerprint);
    return result;
}

PyObject *wp_py_run_record_late(PyObject *object, PyObject *arguments) {
    const run_object *self = (run_object *)object;
    int64_t step = 0;
    PyObject *values = NULL;
    numbers metrics;
    if (!PyArg_ParseTuple(arguments, "LO!", &step, &PyDict_Type, &values)) {
        return NULL;
    }
    (void)take_numbers(values, &metrics);
    if (self->run) {
        wp_run_record_late(self->run, step, metrics.items, metrics.count);
    }
    numbers_free(&metrics);
    return Py_NewRef(Py_None);
}

PyObject *wp_py_run_flush_journal(PyObject *object, PyObject *unused) {
    (void)unused;
    if (((run_object *)object)->run) {
        wp_run_flush_journal(((run_object *)object)->run);
    }
    return Py_NewRef(Py_None);
}

PyObject *wp_py_run_note_change(PyObject *object, PyObject *arguments) {
    const char *what = NULL;
    if (!PyArg_ParseTuple(arguments, "y", &what)) {
        return NULL;
    }
    if (((run_object *)object)->run) {
        wp_run_note_change(((run_object *)object)->run, what);
    }
    return Py_NewRef(Py_None);
}

PyObject *wp_py_run_proof(PyObject *object, PyObject *unused) {
    run_object *self = (run_object *)object;
    const wp_proof *proof = &self->proof;
    (void)unused;
    self->has_proof = self->run ? wp_run_proof(self->run, &self->proof) : self->has_proof;
    return self->has_proof
               ? Py_BuildValue("sLLN", wp_verdict_name(proof->verdict), (long long)proof->steps,
                               (long long)proof->step, wp_py_text(proof->cause))
               : Py_NewRef(Py_None);
}

static PyObject *step_to_dict(const wp_history_step *step) {
    PyObject *dict = Py_BuildValue("{sL}", "step", (long long)step->step);
    for (size_t i = 0; dict && i < step->metric_count; i++) {
        const wp_metric *metric = &step->metrics[i];
        PyObject *value = PyFloat_FromDouble(metric->value);
        if (!value || (strcmp(metric->name, "step") != 0 &&
                       PyDict_SetItemString(dict, metric->name, value) < 0)) {
            Py_CLEAR(dict);
        }
        Py_XDECREF(value);
    }
    return dict;
}

PyObject *wp_py_history(PyObject *module, PyObject *arguments) {
    PyObject *path = NULL;
    wp_history *history = NULL;
    wp_error error;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "O&", PyUnicode_FSConverter, &path)) {
        return NULL;
    }
    const char *text = PyBytes_AsString(path);
    PyThreadState *thread = PyEval_SaveThread();
    char *directory = wp_run_locate(text);
    wp_status status = wp_history_open(directory ? directory : text, &history, &error);
    free(directory);
    PyEval_RestoreThread(thread);
    Py_DECREF(path);
    if (status != WP_OK) {
        return wp_py_raise(&error);
    }
    PyObject *list = PyList_New((Py_ssize_t)wp_history_count(history));
    for (size_t i = 0; list && i < wp_history_count(history); i++) {
        PyObject *item = step_to_dict(wp_history_get(history, i));
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) < 0) {
            Py_CLEAR(list);
        }
    }
    wp_history_free(history);
    return list;
}
