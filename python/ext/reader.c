/* waypost._native.Reader */
#include "ext.h"

#include <limits.h>

typedef struct reader_object {
    PyObject ob_base;
    wp_reader *reader;
    bool borrowed;
    wp_py_holds holds;       /* the memory under a reader over a tree */
    PyThread_type_lock lock; /* held while the library works with the GIL released */
} reader_object;

static PyObject *reader_type;

PyObject *wp_py_reader_new(wp_reader *reader, bool borrowed) {
    reader_object *self = (reader_object *)PyType_GenericAlloc((PyTypeObject *)reader_type, 0);
    if (self && !(self->lock = PyThread_allocate_lock())) {
        Py_CLEAR(self);
        PyErr_NoMemory();
    }
    if (self) {
        self->reader = reader;
        self->borrowed = borrowed;
    } else if (!borrowed) {
        wp_reader_close(reader);
    }
    return (PyObject *)self;
}

static wp_status closed(wp_error *error) {
    return wp_error_set(error, WP_INVALID, "The checkpoint is closed. Read inside the with block.");
}

wp_reader *wp_py_reader_get(PyObject *object) {
    wp_error error;
    if ((PyObject *)Py_TYPE(object) != reader_type) {
        PyErr_SetString(PyExc_TypeError, "A Reader is needed.");
        return NULL;
    }
    if (!((reader_object *)object)->reader) {
        closed(&error);
        wp_py_raise(&error);
    }
    return ((reader_object *)object)->reader;
}

static PyThreadState *begin(reader_object *self) {
    PyThreadState *thread = PyEval_SaveThread();
    PyThread_acquire_lock(self->lock, WAIT_LOCK);
    return thread;
}

static void end(reader_object *self, PyThreadState *thread) {
    PyEval_RestoreThread(thread);
    PyThread_release_lock(self->lock);
}

void wp_py_reader_close(PyObject *object) {
    reader_object *self = (reader_object *)object;
    if (self->reader) {
        PyEval_RestoreThread(begin(self));
        wp_reader_close(self->borrowed ? NULL : self->reader);
        self->reader = NULL;
        PyThread_release_lock(self->lock);
    }
    wp_py_holds_release(&self->holds);
}

static void reader_dealloc(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    wp_py_reader_close(object);
    if (((reader_object *)object)->lock) {
        PyThread_free_lock(((reader_object *)object)->lock);
    }
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *open_reader(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *path = NULL;
    wp_reader *reader = NULL;
    wp_error error;
    wp_py_call call = {0};
    wp_io io = wp_py_io(&call);
    wp_reader_options options = {.struct_size = sizeof options, .io = &io};
    if (!PyArg_ParseTuple(arguments, "O&Li", PyUnicode_FSConverter, &path, &options.step,
                          &options.rank)) {
        return NULL;
    }
    options.has_step = options.step >= 0;
    const char *text = PyBytes_AsString(path);
    PyThreadState *thread = PyEval_SaveThread();
    wp_status status = wp_reader_open(text, &options, &reader, &error);
    PyEval_RestoreThread(thread);
    Py_DECREF(path);
    if (status != WP_OK || call.exception) {
        wp_reader_close(reader);
        return wp_py_finish(&call, status, &error);
    }
    return wp_py_reader_new(reader, false);
}

static PyObject *find_format(PyObject *Py_UNUSED(module), PyObject *argument) {
    PyObject *path = NULL;
    const char *format = NULL;
    char file[PATH_MAX];
    if (!PyUnicode_FSConverter(argument, &path)) {
        return NULL;
    }
    const char *text = PyBytes_AsString(path);
    PyThreadState *thread = PyEval_SaveThread();
    wp_status status = wp_format_find(text, &format, file, sizeof file, NULL);
    PyEval_RestoreThread(thread);
    Py_DECREF(path);
    return status == WP_OK ? Py_BuildValue("sN", format, PyUnicode_DecodeFSDefault(file))
                           : Py_NewRef(Py_None);
}

static PyObject *wrap_reader(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *encoded = NULL;
    PyObject *label = NULL;
    PyObject *result = NULL;
    wp_py_holds holds = {0};
    wp_node *tree = NULL;
    wp_reader *reader = NULL;
    wp_error error;
    if (!PyArg_ParseTuple(arguments, "OO&", &encoded, PyUnicode_FSConverter, &label)) {
        return NULL;
    }
    if (wp_py_to_node(encoded, &holds, &tree) == 0) {
        result = wp_reader_wrap(tree, PyBytes_AsString(label), &reader, &error) == WP_OK
                     ? wp_py_reader_new(reader, false)
                     : wp_py_raise(&error);
    }
    if (result) {
        ((reader_object *)result)->holds = holds;
    } else {
        wp_py_holds_release(&holds);
    }
    Py_DECREF(label);
    return result;
}

static PyObject *reader_close(PyObject *self, PyObject *Py_UNUSED(unused)) {
    wp_py_reader_close(self);
    return Py_NewRef(Py_None);
}

static PyObject *reader_describe(PyObject *self, PyObject *Py_UNUSED(unused)) {
    const wp_reader *reader = wp_py_reader_get(self);
    return reader
               ? Py_BuildValue("NsN", wp_py_text(wp_reader_path(reader)), wp_reader_format(reader),
                               wp_py_checkpoint(wp_reader_checkpoint(reader)))
               : NULL;
}

static PyObject *reader_tree(PyObject *self, PyObject *Py_UNUSED(unused)) {
    wp_reader *reader = wp_py_reader_get(self);
    return reader ? wp_py_from_node(reader, wp_reader_tree(reader)) : NULL;
}

static PyObject *reader_entries(PyObject *self, PyObject *Py_UNUSED(unused)) {
    const wp_reader *reader = wp_py_reader_get(self);
    PyObject *list = reader ? PyList_New(0) : NULL;
    for (size_t i = 0; list && i < wp_reader_count(reader); i++) {
        wp_py_append(&list, wp_py_entry(reader, i));
    }
    return list;
}

/* A request is an entry and a view, and for a read that may transpose or cast, the axes too. */
static int parse_read(PyObject *request, wp_py_holds *holds, wp_read_as *out) {
    PyObject *view = NULL;
    Py_ssize_t axis_count = 0;
    if (!PyArg_ParseTuple(request, "nO|z#", &out->entry, &view, &out->axes, &axis_count) ||
        wp_py_tensor(view, true, holds, &out->target) < 0) {
        return -1;
    }
    if (out->axes && axis_count != out->target.ndim) {
        PyErr_SetString(PyExc_ValueError, "The axes do not fit the view.");
        return -1;
    }
    return 0;
}

static PyObject *read_requests(reader_object *self, PyObject *requests, bool changing) {
    size_t count = 0;
    PyObject *result = NULL;
    wp_py_holds holds = {0};
    wp_read_as *changed = wp_py_allocate_for(requests, sizeof *changed, &count);
    wp_read *plain = changed ? wp_py_allocate_for(requests, sizeof *plain, &count) : NULL;
    for (size_t i = 0;
         plain && i < count &&
         parse_read(PyList_GetItem(requests, (Py_ssize_t)i), &holds, &changed[i]) == 0;
         i++) {
        plain[i] = (wp_read){.entry = changed[i].entry, .target = changed[i].target};
    }
    if (!PyErr_Occurred()) {
        wp_py_call call = {0};
        wp_io io = wp_py_io(&call);
        wp_error error;
        PyThreadState *thread = begin(self);
        wp_status status = !self->reader ? closed(&error)
                           : changing ? wp_reader_read_as(self->reader, changed, count, &io, &error)
                                      : wp_reader_read(self->reader, plain, count, &io, &error);
        end(self, thread);
        result = wp_py_finish(&call, status, &error);
    }
    wp_py_holds_release(&holds);
    PyMem_Free(plain);
    PyMem_Free(changed);
    return result;
}

static PyObject *reader_read(PyObject *self, PyObject *requests) {
    return read_requests((reader_object *)self, requests, false);
}

static PyObject *reader_read_as(PyObject *self, PyObject *requests) {
    return read_requests((reader_object *)self, requests, true);
}

static PyObject *reader_read_bytes(PyObject *object, PyObject *arguments) {
    reader_object *self = (reader_object *)object;
    Py_ssize_t entry = 0;
    Py_ssize_t offset = 0;
    Py_ssize_t size = 0;
    wp_error error;
    PyObject *bytes = PyArg_ParseTuple(arguments, "nnn", &entry, &offset, &size)
                          ? PyBytes_FromStringAndSize(NULL, size)
                          : NULL;
    if (!bytes) {
        return NULL;
    }
    char *target = PyBytes_AsString(bytes);
    PyThreadState *thread = begin(self);
    wp_status status = self->reader
                           ? wp_reader_read_bytes(self->reader, (size_t)entry, (uint64_t)offset,
                                                  target, (size_t)size, &error)
                           : closed(&error);
    end(self, thread);
    if (status != WP_OK) {
        Py_DECREF(bytes);
        return wp_py_raise(&error);
    }
    return bytes;
}

static PyObject *reader_verify(PyObject *object, PyObject *Py_UNUSED(unused)) {
    reader_object *self = (reader_object *)object;
    wp_py_call call = {0};
    wp_io io = wp_py_io(&call);
    wp_error error;
    PyThreadState *thread = begin(self);
    wp_status status = self->reader ? wp_reader_verify(self->reader, &io, &error) : closed(&error);
    end(self, thread);
    return wp_py_finish(&call, status, &error);
}

int wp_py_add_reader(PyObject *module) {
    static PyMethodDef methods[] = {{"close", reader_close, METH_NOARGS, NULL},
                                    {"describe", reader_describe, METH_NOARGS, NULL},
                                    {"tree", reader_tree, METH_NOARGS, NULL},
                                    {"entries", reader_entries, METH_NOARGS, NULL},
                                    {"read", reader_read, METH_O, NULL},
                                    {"read_as", reader_read_as, METH_O, NULL},
                                    {"read_bytes", reader_read_bytes, METH_VARARGS, NULL},
                                    {"verify", reader_verify, METH_NOARGS, NULL},
                                    {0}};
    static PyMethodDef functions[] = {{"open_reader", open_reader, METH_VARARGS, NULL},
                                      {"find_format", find_format, METH_O, NULL},
                                      {"wrap_reader", wrap_reader, METH_VARARGS, NULL},
                                      {0}};
    static PyType_Slot slots[] = {{Py_tp_dealloc, reader_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"waypost._native.Reader", sizeof(reader_object), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    reader_type = PyType_FromSpec(&spec);
    return !reader_type || PyModule_AddObjectRef(module, "Reader", reader_type) < 0
               ? -1
               : PyModule_AddFunctions(module, functions);
}
