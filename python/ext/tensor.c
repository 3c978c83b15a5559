/* A View of waypost._nodes as a wp_tensor, through DLPack or the buffer protocol, with no copy. */
#include "ext.h"

#include <sys/mman.h>

/* The head of DLPack's DLTensor, which every version of its ABI begins with. */
typedef struct dlpack_tensor {
    char *data;
    int32_t device_type;
    int32_t device_id;
    int32_t ndim;
    uint8_t type_code;
    uint8_t bits;
    uint16_t lanes;
    int64_t *shape;
    int64_t *strides;
    uint64_t byte_offset;
} dlpack_tensor;

enum { DLPACK_CPU = 1, DLPACK_PINNED = 3 };
/* Set by Python on memory that it has just allocated to read into. */
enum { FRESH = 1 << 16 };

struct wp_py_hold {
    struct wp_py_hold *next;
    PyObject *view;
    Py_buffer buffer;
    int64_t dims[];
};

void wp_py_holds_release(wp_py_holds *holds) {
    while (holds->first) {
        struct wp_py_hold *hold = holds->first;
        holds->first = hold->next;
        if (hold->buffer.obj) {
            PyBuffer_Release(&hold->buffer);
        }
        Py_DECREF(hold->view);
        PyMem_Free(hold);
    }
    holds->manifest_bytes = 0;
}

static int refuse(const char *problem) {
    PyErr_SetString(PyExc_ValueError, problem);
    return -1;
}

static int read_dims(PyObject *tuple, int ndim, int64_t scale, int64_t *dims) {
    if (PyTuple_Size(tuple) != ndim) {
        return refuse("A tensor's shape, strides and start must be tuples of one length.");
    }
    for (int d = 0; d < ndim; d++) {
        dims[d] = PyLong_AsLongLong(PyTuple_GetItem(tuple, d)) * scale;
    }
    return PyErr_Occurred() ? -1 : 0;
}

/* The capsule is never consumed, so it frees its tensor itself when the view lets go of it. */
static int take_capsule(PyObject *capsule, wp_tensor *out) {
    const dlpack_tensor *tensor = PyCapsule_GetPointer(capsule, "dltensor");
    if (!tensor) {
        return -1;
    }
    if ((tensor->device_type != DLPACK_CPU && tensor->device_type != DLPACK_PINNED) ||
        (size_t)tensor->bits * tensor->lanes != 8 * wp_dtype_bytes(out->dtype) ||
        tensor->ndim != out->ndim ||
        (out->ndim &&
         memcmp(tensor->shape, out->shape, (size_t)out->ndim * sizeof(int64_t)) != 0)) {
        return refuse("The DLPack tensor is not in host memory, or is not as described.");
    }
    out->data = tensor->data ? tensor->data + tensor->byte_offset : NULL;
    return 0;
}

static int take_buffer(PyObject *source, bool writable, Py_buffer *buffer, int64_t *strides,
                       wp_tensor *out) {
    bool opaque = out->dtype == WP_OPAQUE;
    int flags = (opaque ? PyBUF_C_CONTIGUOUS : PyBUF_STRIDES) | (writable ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(source, buffer, flags) < 0) {
        return -1;
    }
    out->data = buffer->buf;
    out->opaque_bytes = (uint64_t)buffer->len;
    if (opaque) {
        return 0;
    }
    bool fits = buffer->ndim == out->ndim && (size_t)buffer->itemsize == wp_dtype_bytes(out->dtype);
    for (int d = 0; fits && d < out->ndim; d++) {
        fits = buffer->shape[d] == out->shape[d];
        strides[d] = buffer->strides[d];
    }
    out->strides_bytes = strides;
    return fits ? 0 : refuse("The buffer is not as described.");
}

/* Faulting in huge pages takes a fraction of the time that small ones do. */
static void advise_huge_pages(const wp_tensor *tensor) {
    enum { PAGE_BYTES = 4096, WORTH_BYTES = 2 << 20 };
    size_t size = wp_dtype_bytes(tensor->dtype);
    for (int d = 0; d < tensor->ndim; d++) {
        size *= (size_t)tensor->shape[d];
    }
    size_t lead = (uintptr_t)tensor->data % PAGE_BYTES;
    if (size >= WORTH_BYTES && tensor->dtype != WP_OPAQUE) {
        (void)madvise((char *)tensor->data - lead, size + lead, MADV_HUGEPAGE);
    }
}

int wp_py_tensor(PyObject *view, bool writable, wp_py_holds *holds, wp_tensor *out) {
    PyObject *source = NULL;
    PyObject *shape = NULL;
    PyObject *strides = NULL;
    PyObject *full_shape = NULL;
    PyObject *start = NULL;
    const char *dtype = NULL;
    unsigned flags = 0;
    int placement = 0;
    if (!PyArg_ParseTuple(view, "OsO!OIiOO", &source, &dtype, &PyTuple_Type, &shape, &strides,
                          &flags, &placement, &full_shape, &start)) {
        return -1;
    }
    int ndim = (int)PyTuple_Size(shape);
    struct wp_py_hold *hold = PyMem_Calloc(1, sizeof *hold + 4 * (size_t)ndim * sizeof(int64_t));
    if (!hold) {
        PyErr_NoMemory();
        return -1;
    }
    hold->view = Py_NewRef(view);
    hold->next = holds->first;
    holds->first = hold;
    int64_t *dims = hold->dims;
    *out = (wp_tensor){wp_dtype_from_name(dtype), ndim, dims, .flags = flags & (FRESH - 1U),
                       .placement = (wp_placement)placement};
    if (!out->dtype) {
        out->dtype = WP_OPAQUE;
        out->opaque_type = dtype;
    }
    out->strides_bytes = strides == Py_None ? NULL : dims + ndim;
    out->full_shape = dims + 2 * ndim;
    out->start = dims + 3 * ndim;
    if (read_dims(shape, ndim, 1, dims) < 0 ||
        (out->strides_bytes &&
         read_dims(strides, ndim, (int64_t)wp_dtype_bytes(out->dtype), dims + ndim) < 0) ||
        (placement == WP_SHARDED && (read_dims(full_shape, ndim, 1, dims + 2 * ndim) < 0 ||
                                     read_dims(start, ndim, 1, dims + 3 * ndim) < 0))) {
        return -1;
    }
    if (flags & WP_INDIRECT) {
        out->data = source;
        return 0;
    }
    int result = PyCapsule_CheckExact(source)
                     ? take_capsule(source, out)
                     : take_buffer(source, writable, &hold->buffer, dims + ndim, out);
    if (result == 0 && flags & FRESH) {
        advise_huge_pages(out);
    }
    return result;
}
