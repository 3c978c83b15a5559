/* Hands the URLs that the library does not know to waypost._fsspec. */
#include "ext.h"

#define REPLY "waypost.reply"

static PyObject *reply_file(PyObject *capsule, PyObject *arguments) {
    const char *name = NULL;
    const char *version = NULL;
    unsigned long long size = 0;
    long long modified_ns = 0;
    if (!PyArg_ParseTuple(arguments, "yKLy", &name, &size, &modified_ns, &version)) {
        return NULL;
    }
    return PyBool_FromLong(
        wp_file_reply_file(PyCapsule_GetPointer(capsule, REPLY), name, size, modified_ns, version));
}

static PyObject *reply_bytes(PyObject *capsule, PyObject *bytes) {
    char *data = NULL;
    Py_ssize_t size = 0;
    wp_file_reply *reply = PyCapsule_GetPointer(capsule, REPLY);
    if (PyBytes_AsStringAndSize(bytes, &data, &size) < 0) {
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    bool wanted = wp_file_reply_bytes(reply, data, (size_t)size);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(wanted);
}

static PyObject *reply_sent(PyObject *capsule, PyObject *number) {
    size_t size = PyLong_AsSize_t(number);
    return PyErr_Occurred() ? NULL
                            : PyBool_FromLong(wp_file_reply_progress(
                                  PyCapsule_GetPointer(capsule, REPLY), size, true));
}

static PyObject *bind(PyMethodDef *method, wp_file_reply *reply) {
    PyObject *capsule = PyCapsule_New(reply, REPLY, NULL);
    PyObject *function = capsule ? PyCFunction_New(method, capsule) : NULL;
    Py_XDECREF(capsule);
    return function;
}

static PyObject *call_place(PyObject *place, const wp_file_request *request, wp_file_reply *reply) {
    static PyMethodDef file = {"reply", reply_file, METH_VARARGS, NULL};
    static PyMethodDef bytes = {"reply", reply_bytes, METH_O, NULL};
    static PyMethodDef sent = {"reply", reply_sent, METH_O, NULL};
    const char *name = request->name;
    unsigned long long size = request->size_bytes;
    switch (request->action) {
    case WP_FILE_LIST:
        return PyObject_CallMethod(place, "list", "sN", name, bind(&file, reply));
    case WP_FILE_READ:
        return PyObject_CallMethod(place, "read", "sKKN", name, (unsigned long long)request->offset,
                                   size, bind(&bytes, reply));
    case WP_FILE_WRITE:
        return PyObject_CallMethod(place, "write", "sy#N", name, request->data, (Py_ssize_t)size,
                                   PyBool_FromLong(request->only_new));
    case WP_FILE_UPLOAD:
        return PyObject_CallMethod(place, "upload", "sNKzNNN", name, wp_py_text(request->path),
                                   size, request->equal, PyBool_FromLong(request->only_new),
                                   bind(&sent, reply), bind(&file, reply));
    case WP_FILE_REMOVE:
        return PyObject_CallMethod(place, "remove", "s", name);
    default:
        return Py_NewRef(Py_None);
    }
}

static wp_status leave(PyGILState_STATE gil, wp_error *error) {
    PyObject *other = NULL;
    wp_status status = PyErr_Occurred() ? wp_py_catch(&other, error) : WP_OK;
    if (other && PyErr_GivenExceptionMatches(other, PyExc_KeyboardInterrupt)) {
        PyErr_SetInterrupt();
    }
    Py_XDECREF(other);
    PyGILState_Release(gil);
    return status;
}

static wp_status open_place(void *context, const char *url, void **place, wp_error *error) {
    (void)context;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *module = PyImport_ImportModule("waypost._fsspec");
    *place = module ? PyObject_CallMethod(module, "Place", "N", wp_py_text(url)) : NULL;
    Py_XDECREF(module);
    return leave(gil, error);
}

static wp_status serve(void *place, const wp_file_request *request, wp_file_reply *reply,
                       wp_error *error) {
    if (!Py_IsInitialized()) {
        return wp_error_set(error, WP_STORAGE, "Python has ended.");
    }
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_XDECREF(call_place(place, request, reply));
    return leave(gil, error);
}

static void close_place(void *place) {
    if (Py_IsInitialized()) {
        PyGILState_STATE gil = PyGILState_Ensure();
        Py_DECREF((PyObject *)place);
        PyGILState_Release(gil);
    }
}

void wp_py_register_file_system(void) {
    static const wp_file_system system = {sizeof system, NULL, open_place, serve, close_place};
    (void)wp_file_system_register(&system, NULL);
}
