#include "ext.h"

int wp_py_add_names(PyObject *module) {
    (void)module;
    return 0;
}
