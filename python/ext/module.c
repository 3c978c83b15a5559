#include "ext.h"

static PyObject *classes[WP_PY_CHECKPOINT + 1];

PyObject *wp_py_class_get(wp_py_class which) {
    return classes[which];
}

static int import_classes(void) {
    static const char *const names[] = {"Tagged", "Members", "View", "Stored", "Checkpoint"};
    PyObject *nodes = PyImport_ImportModule("waypost._nodes");
    for (int i = 0; nodes && i <= WP_PY_CHECKPOINT && !PyErr_Occurred(); i++) {
        classes[i] = PyObject_GetAttrString(nodes, names[i]);
    }
    Py_XDECREF(nodes);
    return PyErr_Occurred() ? -1 : 0;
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
    if (module &&
        (import_classes() < 0 || wp_py_add_functions(module) < 0 || wp_py_add_reader(module) < 0 ||
         wp_py_add_run(module) < 0 || wp_py_add_order(module) < 0 || wp_py_add_names(module) < 0)) {
        Py_CLEAR(module);
    }
    return module;
}
