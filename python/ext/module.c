#include "ext.h"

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

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "waypost._native",
    .m_doc = "The C engine.",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (wp_py_add_order(module) < 0 || wp_py_add_names(module) < 0)) {
        Py_CLEAR(module);
    }
    return module;
}
