/* What the extension's files share. It uses the limited API and Waypost's public header only. */
#ifndef WP_PYTHON_EXT_H
#define WP_PYTHON_EXT_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "waypost.h"

/* Raises the waypost.Error that matches `error` and returns NULL. If a Python callback failed, its
 * exception is already set and stays. */
PyObject *wp_py_raise(const wp_error *error);

/* Each adds its functions and types to the module, and returns 0 or -1. */
int wp_py_add_order(PyObject *module);
int wp_py_add_names(PyObject *module);

#endif
