/* Errors and calls on their way between Python and the library. */
#include "run.h"

PyObject *wp_py_raise(const wp_error *error) {
    if (PyErr_Occurred()) {
        return NULL;
    }
    PyObject *errors = PyImport_ImportModule("waypost._errors");
    PyObject *exception =
        errors ? PyObject_CallMethod(errors, "from_status", "iiy", (int)error->status,
                                     error->system_error, error->message)
               : NULL;
    if (exception) {
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    }
    Py_XDECREF(exception);
    Py_XDECREF(errors);
    return NULL;
}

wp_status wp_py_catch(PyObject **kept, wp_error *error) {
    PyObject *type = NULL;
    PyObject *exception = NULL;
    PyObject *traceback = NULL;
    int status = WP_CANCELLED;
    int number = 0;
    const char *message = "A callback failed.";
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    if (traceback) {
        PyException_SetTraceback(exception, traceback);
    }
    PyObject *errors = error ? PyImport_ImportModule("waypost._errors") : NULL;
    PyObject *facts = errors ? PyObject_CallMethod(errors, "to_status", "(O)", exception) : NULL;
    if (!facts || !PyArg_ParseTuple(facts, "iiy", &status, &number, &message)) {
        PyErr_Clear();
    }
    if (error) {
        wp_error_set(error, (wp_status)status, "%s", message);
        error->system_error = number;
    }
    if (status == WP_CANCELLED && !*kept) {
        *kept = Py_NewRef(exception);
    }
    Py_XDECREF(facts);
    Py_XDECREF(errors);
    Py_XDECREF(type);
    Py_XDECREF(exception);
    Py_XDECREF(traceback);
    return (wp_status)status;
}

PyObject *wp_py_finish(wp_py_call *call, wp_status status, const wp_error *error) {
    PyObject *exception = call->exception;
    call->exception = NULL;
    if (exception) {
        PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(exception)), exception,
                      PyException_GetTraceback(exception));
        return NULL;
    }
    return status == WP_OK ? Py_NewRef(Py_None) : wp_py_raise(error);
}

PyObject *wp_py_run_call(PyObject *object, run_call function, const void *argument) {
    run_object *self = (run_object *)object;
    wp_error error;
    /* The library would refuse too, but by then a close has given up the handle. */
    if (self->hook_thread && self->hook_thread == PyThread_get_thread_ident()) {
        wp_error_set(&error, WP_INVALID,
                     "A commit hook cannot call into its own run. Set a flag for the loop.");
        return wp_py_raise(&error);
    }
    if (!self->run || self->busy) {
        wp_error_set(&error, WP_INVALID, "%s",
                     self->busy ? "The run is in use: by another thread, or by the call that ran "
                                  "this hook or signal handler."
                                : "The run is closed.");
        return wp_py_raise(&error);
    }
    self->busy = true;
    self->thread = PyThread_get_thread_ident();
    PyThreadState *thread = PyEval_SaveThread();
    wp_status status = function(self, argument, &error);
    PyEval_RestoreThread(thread);
    self->busy = false;
    if (status == WP_CANCELLED && !self->call.exception) {
        self->call.exception = self->hook_exception;
        self->hook_exception = NULL;
    }
    if (self->call.exception || (status != WP_OK && status != WP_STOPPED)) {
        return wp_py_finish(&self->call, status, &error);
    }
    return PyLong_FromLong(status == WP_STOPPED ? wp_signal_received() : 0);
}
