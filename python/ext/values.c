/* The Python classes and small values that the other files build on. */
#include "ext.h"

PyObject *wp_py_classes[WP_PY_CHECKPOINT + 1];

int wp_py_import_classes(void) {
    static const char *const names[] = {"Tagged", "Members", "View", "Stored", "Checkpoint"};
    PyObject *nodes = PyImport_ImportModule("waypost._nodes");
    for (int i = 0; nodes && i <= WP_PY_CHECKPOINT && !PyErr_Occurred(); i++) {
        wp_py_classes[i] = PyObject_GetAttrString(nodes, names[i]);
    }
    Py_XDECREF(nodes);
    return PyErr_Occurred() ? -1 : 0;
}

PyObject *wp_py_text(const char *text) {
    return PyUnicode_DecodeFSDefault(text);
}

PyObject *wp_py_dims(int ndim, const int64_t *dims) {
    PyObject *tuple = PyTuple_New(ndim);
    for (int d = 0; tuple && d < ndim; d++) {
        PyObject *size = PyLong_FromLongLong(dims[d]);
        if (!size || PyTuple_SetItem(tuple, d, size) < 0) {
            Py_CLEAR(tuple);
        }
    }
    return tuple;
}

void wp_py_append(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item) < 0) {
        Py_CLEAR(*list);
    }
    Py_XDECREF(item);
}

void *wp_py_allocate_for(PyObject *list, size_t item_bytes, size_t *count) {
    Py_ssize_t size = PyList_Size(list);
    void *items = size < 0 ? NULL : PyMem_Calloc((size_t)size + 1, item_bytes);
    if (!items && size >= 0) {
        PyErr_NoMemory();
    }
    *count = items ? (size_t)size : 0;
    return items;
}
