/* What the extension's files share. It uses the limited API and Waypost's public header only. */
#ifndef WP_PYTHON_EXT_H
#define WP_PYTHON_EXT_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "waypost.h"

#include <string.h>

/* Raises the waypost.Error that matches `error` and returns NULL. If a Python callback failed, its
 * exception is already set and stays. */
PyObject *wp_py_raise(const wp_error *error);

/* A class of waypost._nodes, borrowed. */
typedef enum wp_py_class {
    WP_PY_TAGGED,
    WP_PY_MEMBERS,
    WP_PY_VIEW,
    WP_PY_STORED,
    WP_PY_CHECKPOINT
} wp_py_class;
extern PyObject *wp_py_classes[WP_PY_CHECKPOINT + 1];
int wp_py_import_classes(void);

/* Text from the library, which may hold a path's undecodable bytes. */
PyObject *wp_py_text(const char *text);
PyObject *wp_py_dims(int ndim, const int64_t *dims);
/* Takes over `item`. If that is NULL or cannot be added, the list is cleared. */
void wp_py_append(PyObject **list, PyObject *item);
/* Zeroed room for as many items as the list has, for PyMem_Free. */
void *wp_py_allocate_for(PyObject *list, size_t item_bytes, size_t *count);
PyObject *wp_py_checkpoint(const wp_checkpoint *about);

/* Holds the memory of tensors for as long as C uses it. Starts as {0}. Needs the GIL. */
typedef struct wp_py_holds {
    struct wp_py_hold *first;
    int64_t manifest_bytes; /* of the bytes values that did not become tensors */
} wp_py_holds;

void wp_py_holds_release(wp_py_holds *holds);

/* Each returns 0, or -1 with an exception set. */
int wp_py_tensor(PyObject *view, bool writable, wp_py_holds *holds, wp_tensor *out);
/* `holds` is NULL for a part of the tree in which the format allows no tensor. */
int wp_py_to_node(PyObject *encoded, wp_py_holds *holds, wp_node **out);

/* `node` is part of the reader's tree. Bytes that lie in a data file are read. */
PyObject *wp_py_from_node(wp_reader *reader, const wp_node *node);
PyObject *wp_py_entry(const wp_reader *reader, size_t index);

/* Carries an exception from a callback, through C, back to the caller. Starts as {0}. */
typedef struct wp_py_call {
    PyObject *exception;
    bool writing; /* whether transfers go from tensors to the host */
    int64_t polled_ns;
    PyObject *under_way; /* the lanes of transfers that are started and not finished */
} wp_py_call;

/* I/O that lets Ctrl-C through, and moves a WP_INDIRECT tensor by its token's methods. Calls that
 * use it are made with the GIL released. */
wp_io wp_py_io(wp_py_call *call);

/* Takes the current exception. A waypost.Error becomes its status and message. Any other is kept in
 * `*kept` and gives WP_CANCELLED. `error` may be NULL for a callback that cannot fail. */
wp_status wp_py_catch(PyObject **kept, wp_error *error);

/* Ends a call into the library: None, or NULL with the kept exception or the error raised. */
PyObject *wp_py_finish(wp_py_call *call, wp_status status, const wp_error *error);

/* A waypost._native.Reader. One that is `borrowed` is only forgotten when it is closed. */
PyObject *wp_py_reader_new(wp_reader *reader, bool borrowed);
/* The open reader inside one, or NULL with an exception set. */
wp_reader *wp_py_reader_get(PyObject *object);
void wp_py_reader_close(PyObject *object);

/* Fills `out` from a list of (name, float); the names are borrowed. Free it with PyMem_Free. */
int wp_py_metrics(PyObject *pairs, wp_metric **out, size_t *count);
/* The same from (last, every_ns, every_steps, [(metric, count, highest), ...], [entry, ...]);
 * free `best` and `only`. */
int wp_py_keep(PyObject *rules, wp_keep *out);

void wp_py_register_file_system(void);

/* Each adds its functions and types to the module, and returns 0 or -1. */
int wp_py_add_functions(PyObject *module);
int wp_py_add_reader(PyObject *module);
int wp_py_add_run(PyObject *module);
int wp_py_add_follower(PyObject *module);
int wp_py_add_order(PyObject *module);
int wp_py_add_names(PyObject *module);

#endif
