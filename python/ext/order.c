#include "ext.h"

int wp_py_add_order(PyObject *module) {
    (void)module;
    return 0;
}
