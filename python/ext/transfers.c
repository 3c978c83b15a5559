/* The functions of wp_io: interrupts and transfers. Each is entered without the GIL. */
#include "ext.h"

#include <stdlib.h>
#include <time.h>

/* Taking the GIL can cost a whole switch interval, so it is done only now and then. */
static bool poll_signals(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    enum { INTERVAL_NS = 40000000 };
    wp_py_call *call = context;
    struct timespec now;
    (void)done_bytes;
    (void)total_bytes;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t now_ns = now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
    if (now_ns - call->polled_ns < INTERVAL_NS) {
        return true;
    }
    call->polled_ns = now_ns;
    PyGILState_STATE gil = PyGILState_Ensure();
    bool go_on = PyErr_CheckSignals() == 0;
    if (!go_on) {
        wp_py_catch(&call->exception, NULL);
    }
    PyGILState_Release(gil);
    return go_on;
}

static int move_items(const wp_transfer *items, size_t count, bool writing) {
    for (size_t i = 0; i < count; i++) {
        const wp_transfer *item = &items[i];
        PyObject *result = PyObject_CallMethod(
            item->token, writing ? "fetch" : "store", "NNN", wp_py_dims(item->ndim, item->start),
            wp_py_dims(item->ndim, item->shape),
            PyMemoryView_FromMemory(item->host, (Py_ssize_t)item->size_bytes, PyBUF_WRITE));
        if (!result) {
            return -1;
        }
        Py_DECREF(result);
    }
    return 0;
}

/* The copies are all queued before any is waited for. Even after a failure they are waited for,
 * since a device must not write to host memory that is about to be freed. */
static wp_status transfer(void *context, const wp_transfer *items, size_t count, wp_error *error) {
    wp_py_call *call = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    wp_status status =
        move_items(items, count, call->writing) < 0 ? wp_py_catch(&call->exception, error) : WP_OK;
    for (size_t i = 0; i < count; i++) {
        PyObject *result = PyObject_CallMethod(items[i].token, "settle", NULL);
        status = result ? status : wp_py_catch(&call->exception, error);
        Py_XDECREF(result);
    }
    PyGILState_Release(gil);
    return status;
}

/* ---- The fast path for GPUs, which waypost._transfers carries out ---------------------------- */

/* Takes over `arguments`, which may be NULL with an exception set. */
static PyObject *call_python(const char *name, PyObject *arguments) {
    PyObject *module = arguments ? PyImport_ImportModule("waypost._transfers") : NULL;
    PyObject *function = module ? PyObject_GetAttrString(module, name) : NULL;
    PyObject *result = function ? PyObject_CallObject(function, arguments) : NULL;
    Py_XDECREF(function);
    Py_XDECREF(module);
    Py_XDECREF(arguments);
    return result;
}

static wp_status outcome(wp_py_call *call, PyObject *result, wp_error *error) {
    wp_status status = result ? WP_OK : wp_py_catch(&call->exception, error);
    Py_XDECREF(result);
    return status;
}

static wp_status start(void *context, const wp_transfer *items, size_t count, wp_error *error) {
    wp_py_call *call = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    call->under_way = call->under_way ? call->under_way : PySet_New(NULL);
    PyObject *list = call->under_way ? PyList_New(0) : NULL;
    for (const wp_transfer *item = items; list && item < items + count; item++) {
        wp_py_append(&list,
                     Py_BuildValue("ONNN", item->token, wp_py_dims(item->ndim, item->start),
                                   wp_py_dims(item->ndim, item->shape),
                                   PyMemoryView_FromMemory(item->host, (Py_ssize_t)item->size_bytes,
                                                           PyBUF_WRITE)));
    }
    PyObject *arguments =
        list ? Py_BuildValue("NNO", list, PyBool_FromLong(call->writing), call->under_way) : NULL;
    wp_status status = outcome(call, call_python("start", arguments), error);
    PyGILState_Release(gil);
    return status;
}

static wp_status wait_for_lanes(wp_py_call *call, wp_error *error) {
    return outcome(call, call_python("finish", PyTuple_Pack(1, call->under_way)), error);
}

/* Ctrl-C may cut the wait short, and the device must not go on using memory that is then freed. */
static wp_status finish(void *context, wp_error *error) {
    wp_py_call *call = context;
    PyGILState_STATE gil = PyGILState_Ensure();
    wp_status status = call->under_way ? wait_for_lanes(call, error) : WP_OK;
    if (status != WP_OK) {
        (void)wait_for_lanes(call, NULL);
    }
    Py_CLEAR(call->under_way);
    PyGILState_Release(gil);
    return status;
}

static void pin(void *context, void *area, size_t size_bytes, bool pinned) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *arguments = Py_BuildValue("NnN", PyLong_FromVoidPtr(area), (Py_ssize_t)size_bytes,
                                        PyBool_FromLong(pinned));
    (void)outcome(context, call_python("pin", arguments), NULL);
    PyGILState_Release(gil);
}

static wp_status fingerprint(void *context, void *token, uint8_t digest[16], bool *known,
                             wp_error *error) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = call_python("fingerprint", PyTuple_Pack(1, token));
    *known = result && PyBytes_Check(result) && PyBytes_Size(result) == 16;
    if (*known) {
        memcpy(digest, PyBytes_AsString(result), 16);
    }
    wp_status status = outcome(context, result, error);
    PyGILState_Release(gil);
    return status;
}

wp_io wp_py_io(wp_py_call *call) {
    wp_io io = {sizeof io, .context = call, .transfer = transfer, .progress = poll_signals};
    const char *setting = getenv("WAYPOST_FAST_GPU");
    if (setting && strcmp(setting, "1") == 0) {
        io.start_transfer = start;
        io.finish_transfer = finish;
        io.pin = pin;
        io.fingerprint = fingerprint;
    }
    return io;
}
