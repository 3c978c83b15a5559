/* waypost._native.Follower. */
#include "ext.h"

typedef struct follower_object {
    PyObject base;
    wp_follower *follower;
    PyObject *on_message;
    wp_py_call call;
    bool busy;
} follower_object;

static PyObject *follower_type;

static void on_warning(void *context, const char *message) {
    follower_object *self = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result =
        PyObject_CallFunction(self->on_message, "iN", WP_WARNING, wp_py_text(message));
    if (!result) {
        (void)wp_py_catch(&self->call.exception, NULL);
    }
    Py_XDECREF(result);
    PyGILState_Release(gil);
}

static PyObject *refuse_if_busy(const follower_object *self) {
    wp_error error;
    wp_error_set(&error, WP_INVALID, "The follower is in use by another thread.");
    return self->busy ? wp_py_raise(&error) : Py_None;
}

static PyObject *follower_next(PyObject *object, PyObject *arguments) {
    follower_object *self = (follower_object *)object;
    const wp_checkpoint *checkpoint = NULL;
    long long timeout_ns = 0;
    wp_error error;
    if (!PyArg_ParseTuple(arguments, "L", &timeout_ns) || !refuse_if_busy(self)) {
        return NULL;
    }
    self->busy = true;
    PyThreadState *thread = PyEval_SaveThread();
    wp_status status =
        self->follower ? wp_follower_next(self->follower, timeout_ns, &checkpoint, &error) : WP_OK;
    PyEval_RestoreThread(thread);
    self->busy = false;
    return status == WP_OK && !self->call.exception ? wp_py_checkpoint(checkpoint)
                                                    : wp_py_finish(&self->call, status, &error);
}

static PyObject *follower_close(PyObject *object, PyObject *Py_UNUSED(unused)) {
    follower_object *self = (follower_object *)object;
    wp_follower *follower = self->follower;
    if (!refuse_if_busy(self)) {
        return NULL;
    }
    self->follower = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    wp_follower_close(follower);
    PyEval_RestoreThread(thread);
    return wp_py_finish(&self->call, WP_OK, NULL);
}

/* The package closes a follower before it lets go of it. One that is still open belongs to a thread
 * that the interpreter's end has stopped. */
static void follower_dealloc(PyObject *object) {
    follower_object *self = (follower_object *)object;
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (self->follower) {
        return;
    }
    Py_XDECREF(self->on_message);
    Py_XDECREF(self->call.exception);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *open_follower(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *directory = NULL;
    PyObject *callback = NULL;
    wp_follow_options options = {sizeof options, .has_backlog = true, .on_warning = on_warning};
    wp_error error;
    if (!PyArg_ParseTuple(arguments, "ynO", &directory, &options.backlog, &callback)) {
        return NULL;
    }
    follower_object *self =
        (follower_object *)PyType_GenericAlloc((PyTypeObject *)follower_type, 0);
    if (!self) {
        return NULL;
    }
    wp_io io = wp_py_io(&self->call);
    self->on_message = Py_NewRef(callback);
    options.io = &io;
    options.context = self;
    PyThreadState *thread = PyEval_SaveThread();
    wp_status status = wp_follower_open(directory, &options, &self->follower, &error);
    PyEval_RestoreThread(thread);
    if (status != WP_OK) {
        Py_DECREF(self);
        return wp_py_raise(&error);
    }
    return (PyObject *)self;
}

int wp_py_add_follower(PyObject *module) {
    static PyMethodDef methods[] = {{"next", follower_next, METH_VARARGS, NULL},
                                    {"close", follower_close, METH_NOARGS, NULL},
                                    {0}};
    static PyMethodDef functions[] = {{"open_follower", open_follower, METH_VARARGS, NULL}, {0}};
    static PyType_Slot slots[] = {{Py_tp_dealloc, follower_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"waypost._native.Follower", sizeof(follower_object), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    follower_type = PyType_FromSpec(&spec);
    return !follower_type || PyModule_AddObjectRef(module, "Follower", follower_type) < 0
               ? -1
               : PyModule_AddFunctions(module, functions);
}
