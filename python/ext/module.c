#include "ext.h"

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "waypost._native",
    .m_doc = "The C engine.",
    .m_size = -1,
};

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    wp_py_register_file_system();
    if (module && (wp_py_import_classes() < 0 || wp_py_add_functions(module) < 0 ||
                   wp_py_add_reader(module) < 0 || wp_py_add_run(module) < 0 ||
                   wp_py_add_follower(module) < 0 || wp_py_add_order(module) < 0 ||
                   wp_py_add_names(module) < 0)) {
        Py_CLEAR(module);
    }
    return module;
}
