/* Encoded trees of waypost._nodes to wp_node, and back. */
#include "ext.h"

static int check(wp_status status, const wp_error *error) {
    if (status != WP_OK) {
        wp_py_raise(error);
    }
    return status == WP_OK ? 0 : -1;
}

/* The functions up to wp_py_to_node may leave a node in `out` when they fail, or NULL when they
 * succeed: it frees the one and reports the other as a lack of memory. */
static int from_text(PyObject *text, wp_kind kind, wp_node **out) {
    Py_ssize_t size = 0;
    const char *utf8 = PyUnicode_AsUTF8AndSize(text, &size);
    if (utf8) {
        *out = wp_node_new_data(kind, utf8, (size_t)size);
        return 0;
    }
    PyErr_Clear();
    PyObject *bytes = PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass");
    if (!bytes) {
        return -1;
    }
    *out = wp_node_new_data(kind, PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes));
    Py_DECREF(bytes);
    return 0;
}

static int from_integer(PyObject *number, wp_node **out) {
    int overflow = 0;
    long long value = PyLong_AsLongLongAndOverflow(number, &overflow);
    if (!overflow) {
        *out = wp_node_new_integer(value);
        return 0;
    }
    PyObject *digits = PyNumber_ToBase(number, 16);
    int result = digits ? from_text(digits, WP_BIG_INTEGER, out) : -1;
    Py_XDECREF(digits);
    return result;
}

/* The manifest holds bytes as text, so large ones go to a data file as a tensor of this opaque
 * type. So do smaller ones, once there have been many. */
static const char BYTES_TYPE[] = "bytes";
enum { LARGE_BYTES = 8 << 10, MANY_BYTES = 1 << 20, SMALL_BYTES = 128 };

static int from_bytes(PyObject *bytes, wp_py_holds *holds, wp_node **out, wp_error *error) {
    int64_t size = PyBytes_Size(bytes);
    if (!holds || size < (holds->manifest_bytes < MANY_BYTES ? LARGE_BYTES : SMALL_BYTES)) {
        *out = wp_node_new_data(WP_BYTES, PyBytes_AsString(bytes), (size_t)size);
        if (holds) {
            holds->manifest_bytes += size;
        }
        return 0;
    }
    /* A size that differs between ranks would keep them from sharing any WP_AUTO tensor. */
    PyObject *view = Py_BuildValue("Os(L)OIiOO", bytes, BYTES_TYPE, (long long)size, Py_None, 0U,
                                   (int)WP_OWN, Py_None, Py_None);
    wp_tensor tensor;
    int result = view ? wp_py_tensor(view, false, holds, &tensor) : -1;
    Py_XDECREF(view);
    return result < 0 ? -1 : check(wp_node_new_tensor(&tensor, out, error), error);
}

static int from_sequence(PyObject *items, wp_kind kind, wp_py_holds *holds, wp_node **out,
                         wp_error *error) {
    *out = wp_node_new(kind);
    for (Py_ssize_t i = 0, count = PyObject_Size(items); i < count; i++) {
        PyObject *item = kind == WP_LIST ? PyList_GetItem(items, i) : PyTuple_GetItem(items, i);
        wp_node *child = NULL;
        if (!item || wp_py_to_node(item, holds, &child) < 0 ||
            check(wp_node_append(*out, child, error), error) < 0) {
            return -1;
        }
    }
    return 0;
}

static int from_dict(PyObject *dict, wp_py_holds *holds, wp_node **out, wp_error *error) {
    PyObject *key = NULL;
    PyObject *value = NULL;
    *out = wp_node_new(WP_DICT);
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) {
        wp_node *key_node = NULL;
        wp_node *child = NULL;
        if (wp_py_to_node(key, NULL, &key_node) < 0 || wp_py_to_node(value, holds, &child) < 0) {
            wp_node_free(key_node);
            return -1;
        }
        if (check(wp_node_insert(*out, key_node, child, error), error) < 0) {
            return -1;
        }
    }
    return 0;
}

/* An interned name is found in the type's cache, which matters with a Tagged for each tensor. */
static PyObject *field(PyObject *object, const char *name, PyObject **interned) {
    *interned = *interned ? *interned : PyUnicode_InternFromString(name);
    return *interned ? PyObject_GetAttr(object, *interned) : NULL;
}

static int from_tagged(PyObject *tagged, wp_py_holds *holds, wp_node **out, wp_error *error) {
    static PyObject *names[3];
    PyObject *tag = field(tagged, "tag", &names[0]);
    PyObject *value = tag ? field(tagged, "value", &names[1]) : NULL;
    PyObject *detail = value ? field(tagged, "detail", &names[2]) : NULL;
    const char *name = detail ? PyUnicode_AsUTF8AndSize(tag, NULL) : NULL;
    wp_node *detail_node = NULL;
    int result = name && wp_py_to_node(value, holds, out) == 0 &&
                         (detail == Py_None || wp_py_to_node(detail, NULL, &detail_node) == 0)
                     ? check(wp_node_set_tag(*out, name, detail_node, error), error)
                     : -1;
    Py_XDECREF(tag);
    Py_XDECREF(value);
    Py_XDECREF(detail);
    return result;
}

static int convert(PyObject *encoded, wp_py_holds *holds, wp_node **out) {
    /* One for the whole recursion, which would otherwise hold 4 KiB at each level. */
    static _Thread_local wp_error error;
    PyObject *type = (PyObject *)Py_TYPE(encoded);
    wp_tensor tensor;
    if (type == wp_py_classes[WP_PY_TAGGED]) {
        return from_tagged(encoded, holds, out, &error);
    }
    if (type == wp_py_classes[WP_PY_VIEW] && !holds) {
        return check(wp_error_set(&error, WP_INVALID, "A key or a set cannot hold a tensor."),
                     &error);
    }
    if (type == wp_py_classes[WP_PY_VIEW]) {
        return wp_py_tensor(encoded, false, holds, &tensor) < 0
                   ? -1
                   : check(wp_node_new_tensor(&tensor, out, &error), &error);
    }
    if (PyUnicode_Check(encoded)) {
        return from_text(encoded, WP_TEXT, out);
    }
    if (PyDict_Check(encoded)) {
        return from_dict(encoded, holds, out, &error);
    }
    if (PyList_Check(encoded) || PyTuple_Check(encoded)) {
        wp_kind kind = type == wp_py_classes[WP_PY_MEMBERS] ? WP_SET : WP_TUPLE;
        return from_sequence(encoded, PyList_Check(encoded) ? WP_LIST : kind,
                             kind == WP_SET ? NULL : holds, out, &error);
    }
    if (encoded == Py_None) {
        *out = wp_node_new(WP_NONE);
    } else if (PyBool_Check(encoded)) {
        *out = wp_node_new_flag(encoded == Py_True);
    } else if (PyLong_Check(encoded)) {
        return from_integer(encoded, out);
    } else if (PyFloat_Check(encoded)) {
        *out = wp_node_new_real(PyFloat_AsDouble(encoded));
    } else if (PyBytes_Check(encoded)) {
        return from_bytes(encoded, holds, out, &error);
    } else {
        PyErr_Format(PyExc_TypeError, "%R is not part of an encoded tree.", type);
        return -1;
    }
    return 0;
}

int wp_py_to_node(PyObject *encoded, wp_py_holds *holds, wp_node **out) {
    *out = NULL;
    if (Py_EnterRecursiveCall(" in a tree to save")) {
        return -1;
    }
    int result = convert(encoded, holds, out);
    Py_LeaveRecursiveCall();
    if (result < 0) {
        wp_node_free(*out);
        *out = NULL;
    } else if (!*out) {
        PyErr_NoMemory();
    }
    return *out ? 0 : -1;
}

PyObject *wp_py_entry(const wp_reader *reader, size_t index) {
    const wp_entry *entry = wp_reader_entry(reader, index);
    int64_t order[WP_MAX_DIMS];
    for (int d = 0; entry->order && d < entry->ndim; d++) {
        order[d] = entry->order[d];
    }
    return PyObject_CallFunction(
        wp_py_classes[WP_PY_STORED], "nssNNKn", (Py_ssize_t)index, entry->name, entry->dtype_name,
        wp_py_dims(entry->ndim, entry->shape),
        entry->order ? wp_py_dims(entry->ndim, order) : Py_NewRef(Py_None),
        (unsigned long long)entry->size_bytes, (Py_ssize_t)entry->stored_as);
}

typedef struct reading {
    wp_reader *reader;
    PyObject *unread; /* from the index of an entry to the bytes that it is to fill */
} reading;

static PyObject *to_object(reading *job, const wp_node *node);

static PyObject *to_entry(reading *job, size_t index) {
    const wp_entry *entry = wp_reader_entry(job->reader, index);
    if (strcmp(entry->dtype_name, BYTES_TYPE) != 0) {
        return wp_py_entry(job->reader, index);
    }
    PyObject *key = PyLong_FromSize_t(entry->stored_as);
    PyObject *bytes = key ? Py_XNewRef(PyDict_GetItem(job->unread, key)) : NULL;
    if (key && !bytes) {
        bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)entry->size_bytes);
        if (bytes && PyDict_SetItem(job->unread, key, bytes) < 0) {
            Py_CLEAR(bytes);
        }
    }
    Py_XDECREF(key);
    return bytes;
}

static int fill_bytes(const reading *job) {
    size_t count = 0;
    PyObject *key = NULL;
    PyObject *bytes = NULL;
    wp_error error;
    wp_read *reads = PyMem_Calloc((size_t)PyDict_Size(job->unread), sizeof *reads);
    if (!reads) {
        PyErr_NoMemory();
        return -1;
    }
    for (Py_ssize_t at = 0; PyDict_Next(job->unread, &at, &key, &bytes);) {
        size_t index = PyLong_AsSize_t(key);
        const wp_entry *entry = wp_reader_entry(job->reader, index);
        wp_tensor target = {WP_OPAQUE,
                            entry->ndim,
                            entry->shape,
                            PyBytes_AsString(bytes),
                            .opaque_type = BYTES_TYPE,
                            .opaque_bytes = entry->size_bytes};
        reads[count++] = (wp_read){.entry = index, .target = target};
    }
    wp_status status = wp_reader_read(job->reader, reads, count, NULL, &error);
    PyMem_Free(reads);
    return check(status, &error);
}

static PyObject *to_dict(reading *job, const wp_node *node) {
    PyObject *dict = PyDict_New();
    for (size_t i = 0; dict && i < wp_node_count(node); i++) {
        PyObject *key = to_object(job, wp_node_key(node, i));
        PyObject *value = key ? to_object(job, wp_node_child(node, i)) : NULL;
        if (!value || PyDict_SetItem(dict, key, value) < 0) {
            Py_CLEAR(dict);
        }
        Py_XDECREF(key);
        Py_XDECREF(value);
    }
    return dict;
}

static PyObject *to_sequence(reading *job, const wp_node *node) {
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < wp_node_count(node); i++) {
        wp_py_append(&list, to_object(job, wp_node_child(node, i)));
    }
    if (!list || wp_node_kind(node) == WP_LIST) {
        return list;
    }
    PyObject *type =
        wp_node_kind(node) == WP_SET ? wp_py_classes[WP_PY_MEMBERS] : (PyObject *)&PyTuple_Type;
    return PyObject_CallFunction(type, "(N)", list);
}

/* Other tools' files may hold text in no encoding at all. */
static PyObject *to_text(const char *data, size_t size) {
    PyObject *text = PyUnicode_DecodeUTF8(data, (Py_ssize_t)size, "surrogatepass");
    if (!text && PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) {
        PyErr_Clear();
        return PyUnicode_DecodeUTF8(data, (Py_ssize_t)size, "surrogateescape");
    }
    return text;
}

static PyObject *to_value(reading *job, const wp_node *node) {
    size_t size = 0;
    const char *data = wp_node_data(node, &size);
    switch (wp_node_kind(node)) {
    case WP_NONE:
        return Py_NewRef(Py_None);
    case WP_FLAG:
        return PyBool_FromLong(wp_node_flag(node));
    case WP_INTEGER:
        return PyLong_FromLongLong(wp_node_integer(node));
    case WP_BIG_INTEGER:
        return PyLong_FromString(data, NULL, 16);
    case WP_REAL:
        return PyFloat_FromDouble(wp_node_real(node));
    case WP_TEXT:
        return to_text(data, size);
    case WP_BYTES:
        return PyBytes_FromStringAndSize(data, (Py_ssize_t)size);
    case WP_TENSOR:
        return to_entry(job, wp_node_entry(node));
    case WP_DICT:
        return to_dict(job, node);
    default:
        return to_sequence(job, node);
    }
}

static PyObject *to_object(reading *job, const wp_node *node) {
    PyObject *value = to_value(job, node);
    const wp_node *detail = wp_node_detail(node);
    if (!value || !wp_node_tag(node)) {
        return value;
    }
    return PyObject_CallFunction(wp_py_classes[WP_PY_TAGGED], "NNN", wp_py_text(wp_node_tag(node)),
                                 value, detail ? to_object(job, detail) : Py_NewRef(Py_None));
}

PyObject *wp_py_from_node(wp_reader *reader, const wp_node *node) {
    reading job = {reader, PyDict_New()};
    PyObject *object = job.unread ? to_object(&job, node) : NULL;
    if (object && PyDict_Size(job.unread) > 0 && fill_bytes(&job) < 0) {
        Py_CLEAR(object);
    }
    Py_XDECREF(job.unread);
    return object;
}
